import * as functions from './browser/index.ts';

/**
 * The browser's code, taken from the compiled functions themselves. A Lambda function is one bundled file with no
 * others to read, and this way the code needs no build of its own and is still checked and linted.
 */
export function script(): string {
  return [...nameKeeper(), ...Object.values(functions), `(${functions.start})();`].join('\n');
}

/** To keep names, esbuild wraps inner functions in a call to one of its own, which the page then needs too. */
function nameKeeper(): string[] {
  const [, name] = /([\w$]+)\(\(\) ?=>/.exec(String(specimen)) ?? [];
  return name ? [`const ${name} = (value) => value;`] : [];
}

function specimen(): unknown {
  return { inner: () => 0 };
}

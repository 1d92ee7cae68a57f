import { existsSync } from 'node:fs';
import { join, resolve } from 'node:path';
import { BucketlineError } from '../../lib/core/errors.ts';

export interface Installation {
  java: string;
  classPath: string[];
}

/** Each brings Java with it. */
export const INSTALL_COMMAND: string =
  process.platform === 'darwin' ? 'brew install zookeeper' : 'sudo apt-get update && sudo apt-get install zookeeper';

const DEBIAN_JAR = '/usr/share/java/zookeeper.jar';
const HOMEBREW_PREFIXES = ['/opt/homebrew', '/usr/local', '/home/linuxbrew/.linuxbrew'];

/** Looks in `ZOOKEEPER_HOME` if that is set, and otherwise where Debian and Homebrew put it. */
export function findZooKeeper(): Installation | undefined {
  const { env } = process;
  // Homebrew keeps its Java off the PATH.
  const homes = [env.JAVA_HOME, ...HOMEBREW_PREFIXES.map((prefix) => `${prefix}/opt/openjdk`)];
  const java = homes.flatMap((home) => (home ? resolve(home, 'bin/java') : [])).find(existsSync) ?? 'java';
  if (env.ZOOKEEPER_HOME) {
    const jars = resolve(env.ZOOKEEPER_HOME, 'lib');
    if (existsSync(jars)) return { java, classPath: [join(jars, '*')] };
    throw new BucketlineError(
      'INVALID_INPUT',
      `ZOOKEEPER_HOME names no ZooKeeper release: ${jars} does not exist. Correct it, or unset it and run: ${INSTALL_COMMAND}`,
    );
  }
  // Debian's jar names all that it needs but a logger, and without one it fails in silence.
  if (existsSync(DEBIAN_JAR)) return { java, classPath: [DEBIAN_JAR, '/usr/share/java/slf4j-simple.jar'] };
  const brew = HOMEBREW_PREFIXES.find((prefix) => existsSync(`${prefix}/opt/zookeeper/libexec`));
  return brew ? { java, classPath: [`${brew}/opt/zookeeper/libexec/*`] } : undefined;
}

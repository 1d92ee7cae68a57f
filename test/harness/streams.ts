import { PassThrough, Readable } from 'node:stream';
import { setImmediate } from 'node:timers/promises';

/** Streams of every kind that give `size` bytes each of "a", "b" and "c", all from one buffer that they fill again. */
export async function refillingStreams(size) {
  function* refilled() {
    const chunk = Buffer.alloc(size);
    for (const letter of 'abc') yield chunk.fill(letter);
  }
  async function* generator() {
    yield* refilled();
  }
  const web = (highWaterMark, pause = undefined) => {
    const chunks = refilled();
    const pull = async (controller) => {
      if (pause) await pause();
      const { value } = chunks.next();
      return value ? controller.enqueue(value) : controller.close();
    };
    return new ReadableStream({ pull }, { highWaterMark });
  };
  const started = web(1);
  await setImmediate();
  const pushed = refilled();
  const pushing = new Readable({ read: () => pushing.push(pushed.next().value ?? null) });
  const [passing, transforming] = [new PassThrough(), new TransformStream()];
  const writer = transforming.writable.getWriter();
  void setImmediate().then(async () => {
    for (const chunk of refilled()) await new Promise((written) => passing.write(chunk, written));
    passing.end();
  });
  void setImmediate().then(async () => {
    for (const chunk of refilled()) await writer.write(chunk);
    await writer.close();
  });
  // The last ones are made only when they are sent, since they start to read ahead by themselves.
  return () => {
    const node = [generator(), Readable.from(refilled()), pushing, passing];
    return [...node, transforming.readable, started, web(0), web(1), web(1, setImmediate), web(8)];
  };
}

import { BucketlineError } from '../core/errors.ts';
import { LIMITS } from '../core/limits.ts';

const LF = 0x0a;
const CR = 0x0d;
const BLANKS = [0x20, 0x09, CR];
const BOM = Buffer.from('\ufeff');
const MAX_LINE_BYTES = 64 * 1024 * 1024;

export interface InputLine {
  /** From 1, counting blank lines too, as an editor does. */
  number: number;
  body: Buffer;
}

/**
 * Yields lines in batches, as soon as a chunk completes them. A leading BOM, line endings and blank lines are left out.
 * All else stays as it is, which is why this works on bytes and never decodes them.
 */
export async function* linesOf(chunks: AsyncIterable<Buffer>): AsyncIterable<InputLine[]> {
  let pieces: Buffer[] = [];
  let bytes = 0;
  let number = 1;
  const add = (piece: Buffer): void => {
    pieces.push(piece);
    bytes += piece.length;
  };
  const take = (): InputLine[] => {
    const whole = Buffer.concat(pieces);
    const body = withoutEnding(number === 1 ? firstLine(whole) : whole);
    const line = { number: number++, body };
    pieces = [];
    bytes = 0;
    return body.every((byte) => BLANKS.includes(byte)) ? [] : [line];
  };

  for await (const chunk of chunks) {
    const lines: InputLine[] = [];
    for (let start = 0; start < chunk.length && bytes <= MAX_LINE_BYTES; ) {
      const end = chunk.indexOf(LF, start);
      add(chunk.subarray(start, end < 0 ? undefined : end));
      if (end < 0 || bytes > MAX_LINE_BYTES) break;
      lines.push(...take());
      start = end + 1;
      if (lines.length === LIMITS.segmentMessages) yield lines.splice(0);
    }
    if (lines.length > 0) yield lines;
    if (bytes > MAX_LINE_BYTES) {
      throw new BucketlineError('TOO_LARGE', `Line ${number} is longer than 64 MiB. Send it alone, without --lines.`);
    }
  }
  const [last] = take();
  if (last?.number === 1 && last.body.includes(CR)) {
    throw new BucketlineError(
      'INVALID_INPUT',
      "The input ends its lines with CR alone. Convert it with: tr '\\r' '\\n'",
    );
  }
  if (last) yield [last];
}

function firstLine(line: Buffer): Buffer {
  // Either mark of UTF-16 or UTF-32, or two of their characters.
  const start = line.toString('hex', 0, 4);
  if (/^(fffe|feff|0000feff|(?!00)..00(?!00)..00|00(?!00)..00(?!00)..)/.test(start)) {
    throw new BucketlineError(
      'INVALID_INPUT',
      'The input is UTF-16 or UTF-32, which --lines would cut in mid-character. Save it as UTF-8.',
    );
  }
  return line.subarray(0, BOM.length).equals(BOM) ? line.subarray(BOM.length) : line;
}

function withoutEnding(line: Buffer): Buffer {
  return line.at(-1) === CR ? line.subarray(0, -1) : line;
}

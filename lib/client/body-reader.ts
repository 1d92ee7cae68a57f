import { BucketlineError, hasCode, messageOf } from '../core/errors.ts';
import { backoff, pause, s3CodeOf, TRANSFER_TRIES, type Transport } from './transport.ts';

/** What a lease says of its message's body. */
export interface WireBody {
  id: string;
  size: number;
  bodyBase64?: string;
  bodyUrl?: string;
  checksum?: number;
  etag?: string;
}

const CRC_TABLE = Int32Array.from({ length: 256 }, (_, byte) => {
  let crc = byte;
  for (let bit = 0; bit < 8; bit++) crc = crc & 1 ? 0xedb88320 ^ (crc >>> 1) : crc >>> 1;
  return crc;
});

/** Reads a leased message's body, from the start each time. Whoever gets its last byte has got the right bytes. */
export class BodyReader {
  /** Why a read failed, if one did. */
  failure: unknown;
  readonly #transport: Transport;
  readonly #body: WireBody;
  readonly #leasePath: string;

  constructor(transport: Transport, body: WireBody, leasePath: string) {
    this.#transport = transport;
    this.#body = body;
    this.#leasePath = leasePath;
  }

  readonly bytes = async (): Promise<Uint8Array> => {
    const bytes = new Uint8Array(this.#body.size);
    let filled = 0;
    for await (const chunk of this.#checked()) {
      bytes.set(chunk, filled);
      filled += chunk.length;
    }
    return bytes;
  };

  readonly text = async (): Promise<string> => new TextDecoder('utf-8', { ignoreBOM: true }).decode(await this.bytes());

  readonly json = async <T>(): Promise<T> => JSON.parse(new TextDecoder().decode(await this.bytes()));

  readonly stream = async (): Promise<ReadableStream<Uint8Array>> => {
    const chunks = this.#checked();
    const pull = async (controller: ReadableStreamDefaultController<Uint8Array>): Promise<void> => {
      const { value } = await chunks.next();
      return value ? controller.enqueue(value) : controller.close();
    };
    return new ReadableStream({ pull, cancel: () => void chunks.return() }, { highWaterMark: 0 });
  };

  /** Holds the last chunk back until the size and the checksum are known to be right. */
  async *#checked(): AsyncGenerator<Uint8Array, void> {
    const { size, checksum, bodyUrl, bodyBase64 = '' } = this.#body;
    const last: Uint8Array[] = [];
    let [read, crc] = [0, 0];
    try {
      for await (const chunk of bodyUrl ? this.#download(bodyUrl) : [fromBase64(bodyBase64)]) {
        read += chunk.length;
        if (read > size) break;
        if (checksum !== undefined) crc = crc32(chunk, crc);
        if (read < size) yield chunk;
        else last.push(chunk);
      }
      if (read !== size) throw this.#corrupt(`does not have the ${size} bytes that were stored`);
      if (checksum !== undefined && crc !== checksum) throw this.#corrupt('does not match its checksum');
    } catch (error) {
      if (!hasCode(this.failure, 'CORRUPT_PAYLOAD')) this.failure = error;
      throw error;
    }
    yield* last;
  }

  /** After a failure it asks for the rest. A refused address may have expired, so it asks the API for a new one. */
  async *#download(firstUrl: string): AsyncGenerator<Uint8Array, void> {
    const { size, etag } = this.#body;
    let [url, offset, failures] = [firstUrl, 0, 0];
    for (;;) {
      const controller = new AbortController();
      // The time limit runs only while S3 is awaited, so a slow reader is not cut off.
      const inTime = <T>(step: Promise<T>): Promise<T> => {
        const timer = setTimeout(() => controller.abort(new Error('it took too long')), this.#transport.tryMs);
        return step.finally(() => clearTimeout(timer));
      };
      try {
        const headers = offset > 0 ? { range: `bytes=${offset}-` } : undefined;
        const response = await inTime(this.#transport.fetch(url, { headers, signal: controller.signal }));
        if (response.status !== (offset > 0 ? 206 : 200)) {
          const code = await inTime(s3CodeOf(response));
          if (code === 'NoSuchKey' || code === 'InvalidRange') throw this.#corrupt('is missing from S3');
          if (response.status < 500) url = await this.#newUrl();
          throw new Error(`it answered ${response.status} ${code}`.trim());
        }
        if (etag && !response.headers.get('etag')?.includes(etag)) throw this.#corrupt('was replaced in S3');
        for (const reader = response.body?.getReader(); ; failures = 0) {
          const { value } = reader ? await inTime(reader.read()) : {};
          if (!value) return;
          offset += value.length;
          yield value;
        }
      } catch (error) {
        if (hasCode(error, 'CORRUPT_PAYLOAD', 'LEASE_LOST')) throw error;
        if (offset >= size) return;
        if (++failures === TRANSFER_TRIES) {
          throw new BucketlineError('UNAVAILABLE', `A transfer with S3 failed: ${messageOf(error)}.`);
        }
        await pause(backoff(failures));
      } finally {
        controller.abort();
      }
    }
  }

  async #newUrl(): Promise<string> {
    const call = { method: 'GET', path: this.#leasePath, harmless: true };
    return (await this.#transport.call<{ bodyUrl: string }>(call)).value.bodyUrl;
  }

  #corrupt(what: string): BucketlineError {
    return new BucketlineError('CORRUPT_PAYLOAD', `Message ${this.#body.id} cannot be read: its body ${what}.`);
  }
}

/** Computes the same CRC-32 as zlib, which edge runtimes do not have. */
function crc32(bytes: Uint8Array, earlier: number): number {
  let crc = ~earlier;
  for (let at = 0; at < bytes.length; at++)
    crc = (CRC_TABLE[(crc ^ (bytes[at] as number)) & 255] as number) ^ (crc >>> 8);
  return ~crc >>> 0;
}

function fromBase64(base64: string): Uint8Array {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return bytes;
}

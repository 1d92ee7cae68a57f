export function number(value: number): string {
  return value.toLocaleString('en-US');
}

export function plural(count: number, noun: string): string {
  return `${number(count)} ${noun}${count === 1 ? '' : 's'}`;
}

export function capital(word: string): string {
  return word.charAt(0).toUpperCase() + word.slice(1);
}

/** In its two largest units: "3h 5m". */
export function age(ms: number): string {
  const seconds = Math.floor(Math.max(0, ms) / 1000);
  const amounts = [seconds / 86_400, (seconds / 3600) % 24, (seconds / 60) % 60, seconds % 60].map(Math.floor);
  const first = amounts.findIndex((amount) => amount > 0);
  const parts = amounts.map((amount, index) => (amount > 0 ? amount + 'dhms'.charAt(index) : ''));
  return first === -1
    ? '0s'
    : parts
        .slice(first, first + 2)
        .join(' ')
        .trim();
}

export function relative(time: string, now: number): string {
  const ms = Date.parse(time) - now;
  return Math.abs(ms) < 1000 ? 'now' : ms > 0 ? `in ${age(ms)}` : `${age(-ms)} ago`;
}

export function byteSize(bytes: number): string {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${['B', 'KiB', 'MiB', 'GiB'][power]}`;
}

/** Nothing, unless the bytes are UTF-8. A preview may end in the middle of a character. */
export function textOfBase64(base64: string, isPreview: boolean): string | undefined {
  try {
    const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
    return new TextDecoder('utf-8', { fatal: true }).decode(bytes, { stream: isPreview });
  } catch {
    return undefined;
  }
}

const MONTHS = 'january february march april may june july august september october november december'.split(' ');
const WEEKDAY = /^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? /;
const CLOCK = /(?:^|[t ]|at )(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d+))?)? ?([ap]m)?/;
const ZONE = /(?:z|utc|gmt)? ?([+-])(\d\d?):?(\d\d)?(?= |$)|(?<![a-z])(?:z|utc|gmt)(?![a-z])/;
const DAYS = [
  /^(?<year>\d{4})[-/.](?<month>\d\d?)[-/.](?<day>\d\d?)/,
  /^(?<day>\d\d?)(?:st|nd|rd|th)?[ -](?<month>[a-z]{3,9})\.?,?[ -](?<year>\d{4})/,
  /^(?<month>[a-z]{3,9})\.? (?<day>\d\d?)(?:st|nd|rd|th)?,? (?<year>\d{4})/,
];
const FORMS = 'Give a time such as 2030-01-31T09:00:00Z (ISO 8601) or "31 Jan 2030 09:00 +01:00".';

/** A moment, as people and their tools write one, or else what is wrong with the text. It never guesses. */
export function parseInstant(typed: string): Date | string {
  const text = typed.trim().toLowerCase().replace(/\s+/g, ' ').replace(WEEKDAY, '');
  if (/^\d\d?[-/.]\d\d?[-/.]\d/.test(text)) return 'The day and the month could be either way round. Write YYYY-MM-DD.';

  // date(1) puts the year last.
  const ordered = text.replace(/^([a-z]+ \d\d?) (\d\d:.+) (\d{4})$/, '$1 $3 $2');
  const date = DAYS.map((form) => form.exec(ordered)).find(Boolean);
  if (!date?.groups) return FORMS;
  const rest = ordered.slice(date[0].length);
  const [, hour = '0', minute = '0', second = '0', fraction = '0', half] = CLOCK.exec(rest) ?? [];
  const afterClock = rest.replace(CLOCK, ' ');
  const zone = ZONE.exec(afterClock);
  if (!zone)
    return 'It names no certain time zone, so it is ambiguous. End it with Z, UTC or an offset such as +01:00.';
  if (/[^ ,]/.test(afterClock.replace(ZONE, ''))) return FORMS;

  const { year, month = '', day } = date.groups;
  const monthNumber = Number(month) || MONTHS.findIndex((name) => name.startsWith(month)) + 1;
  const hours = half && Number(hour) <= 12 ? (Number(hour) % 12) + (half === 'pm' ? 12 : 0) : hour;
  const [, sign = '+', zoneHours = 0, zoneMinutes = 0] = zone;
  const clock = `${year}-${two(monthNumber)}-${two(day)}T${two(hours)}:${two(minute)}:${two(second)}`;
  const moment = new Date(`${clock}.${fraction}${sign}${two(zoneHours)}:${two(zoneMinutes)}`);
  // Date would take 30 February for a day in March.
  if (Number.isNaN(moment.getTime()) || !new Date(`${clock}Z`).toISOString().startsWith(clock)) {
    return 'There is no such day or time.';
  }
  return moment;
}

function two(digits: string | number | undefined): string {
  return String(digits).padStart(2, '0');
}

import type { LookupAddress, LookupAllOptions } from 'node:dns';
import { isIP, type LookupFunction } from 'node:net';
import { isLinkLocal } from '../core/endpoints.ts';

type Resolver = (host: string, options: LookupAllOptions) => Promise<LookupAddress[]>;

/** A socket looks up no address that is written out in the URL, so those are checked here. */
export function checkHost(url: URL): void {
  const host = url.hostname.replace(/^\[|\]$/g, '');
  if (isIP(host)) check(host);
}

/** Checks the very addresses that the socket will use, so a name cannot change between the check and the request. */
export function checkedLookup(resolve: Resolver): LookupFunction {
  return (host, options, done) => {
    resolve(host, { ...options, all: true })
      .then((found) => {
        for (const { address } of found) check(address);
        return found;
      })
      .then(
        (found) => (options.all ? done(null, found) : done(null, found[0]?.address ?? '', found[0]?.family)),
        (error) => done(error, ''),
      );
  };
}

function check(address: string): void {
  if (isLinkLocal(address)) throw new Error(`its host has the link-local address ${address}, which is refused`);
}

import { execFile } from 'node:child_process';
import { randomBytes, randomUUID } from 'node:crypto';
import { promisify } from 'node:util';
import { CreateBucketCommand, PutBucketLifecycleConfigurationCommand } from '@aws-sdk/client-s3';
import { describe, expect, test, vi } from 'vitest';
import { within } from '../../lib/core/deadline.ts';
import { expiring, S3Store } from '../../lib/s3/index.ts';
import { bucket, CLIENTS, collect, onMinio, setUp } from './fixture.ts';

describe.each(CLIENTS)('with %s', (client) => {
  test('an object comes back byte for byte, whatever its key', async () => {
    const { payloads, folder } = await setUp(client);
    for (const [name, size] of [
      ['empty', 0],
      ['a b+c&d=é%41?#', 1],
      ['deep/er/still', 300_000],
    ] as const) {
      const bytes = randomBytes(size);
      await payloads.put(folder + name, bytes);
      expect(await payloads.copy(folder + name, `${folder}copy/${name}`)).toBe(true);
      await payloads.delete([folder + name]);
      expect((await payloads.get(`${folder}copy/${name}`))?.equals(bytes)).toBe(true);
      expect(await payloads.head(`${folder}copy/${name}`)).toEqual({ size, etag: expect.stringMatching(/\w{32}/) });
      expect(await payloads.get(folder + name)).toBeUndefined();
    }
    expect(payloads.counters).toMatchObject({ put: 3, copy: 3, delete: 3, get: 6, head: 3, list: 0 });
  });

  test('a presigned upload works with plain fetch, once, and a presigned download reads it', async () => {
    const { payloads, folder } = await setUp(client);
    const key = `${folder}direct`;
    const { url, headers } = await payloads.presignUpload(key, { size: 5, expiresInMs: 60_000 });
    expect(url).not.toMatch(/checksum/i);
    expect((await fetch(url, { method: 'PUT', headers, body: 'first' })).status).toBe(200);
    expect((await fetch(url, { method: 'PUT', headers, body: 'other' })).status).toBe(412);
    const reply = await fetch(await payloads.presignDownload(key, { expiresInMs: 60_000, contentType: 'text/csv' }));
    expect([reply.headers.get('content-type'), await reply.text()]).toEqual(['text/csv', 'first']);
  });
});

// The embedded S3 does not check signatures.
test('a presigned upload is refused with another length or without its condition', async () => {
  const { payloads, folder } = await setUp();
  const { url, headers } = await payloads.presignUpload(`${folder}a`, { size: 5, expiresInMs: 60_000 });
  const longer = await fetch(url, { method: 'PUT', headers: { ...headers, 'content-length': '6' }, body: 'longer' });
  const unconditional = await fetch(url, { method: 'PUT', body: 'first' });
  expect([longer.ok, unconditional.ok]).toEqual([false, false]);
  expect(await payloads.head(`${folder}a`)).toBeUndefined();
});

test('a missing key is no error', async () => {
  const { payloads, folder } = await setUp();
  const key = `${folder}none`;
  expect(await payloads.get(key)).toBeUndefined();
  expect(await payloads.head(key)).toBeUndefined();
  expect(await payloads.copy(key, `${folder}copy`)).toBe(false);
  expect(await payloads.deletePrefix(folder)).toBe(0);
  await expect(payloads.delete([key])).resolves.toBeUndefined();
});

test('listings and deletions span several pages, and keep to their folder', async () => {
  const { proxy, folder } = await setUp();
  const client = proxy.client();
  client.middlewareStack.add((next) => (args) => next({ ...args, input: { ...args.input, MaxKeys: 4 } }), {
    step: 'initialize',
  });
  const payloads = new S3Store({ bucket, client });
  const keys = Array.from({ length: 11 }, (_, n) => `${folder}many/${n}`);
  await Promise.all(
    [...keys, `${folder}many-more/a`, `${folder}top`].map((key) => payloads.put(key, Buffer.from('x'))),
  );

  const pages = await collect(payloads.list(`${folder}many/`));
  expect(pages.length).toBe(3);
  expect(pages.flatMap(({ objects }) => objects.map(({ key }) => key))).toEqual(keys.toSorted());

  expect(await payloads.deletePrefix(`${folder}many/`)).toBe(11);
  await payloads.delete([...Array.from({ length: 1000 }, (_, n) => `${folder}gone-${n}`), `${folder}top`]);
  expect(payloads.counters.delete).toBe(3 + 2);
  expect((await collect(payloads.list(folder)))[0]?.objects).toMatchObject([{ key: `${folder}many-more/a` }]);
});

test.each(['', '/', 'orders'])('the prefix %j is never deleted', async (prefix) => {
  const { payloads, proxy } = await setUp();
  await expect(payloads.deletePrefix(prefix)).rejects.toMatchObject({ code: 'INVALID_INPUT' });
  expect(proxy.requests).toEqual([]);
});

test("closing ends the calls, and leaves a user's client alone", async () => {
  const { proxy, folder } = await setUp();
  const client = proxy.client();
  const destroy = vi.spyOn(client, 'destroy');
  const payloads = new S3Store({ bucket, client });
  payloads.close();
  await expect(payloads.get(`${folder}a`)).rejects.toThrow(/closed/);
  expect(destroy).not.toHaveBeenCalled();
});

test('closing ends the requests that are under way, on a client that was passed in too', async () => {
  const { proxy, folder } = await setUp();
  const payloads = new S3Store({ bucket, client: proxy.client() });
  const arrived = new Promise((resolve) => proxy.onRequest(() => new Promise(resolve)));
  const copying = payloads.copy(`${folder}a`, `${folder}b`, within(600_000));
  await arrived;
  payloads.close();
  await expect(copying).rejects.toThrow(/closed/);
});

test('a program that uses it prints nothing and ends by itself', async () => {
  const program = `import { S3Store } from './lib/s3/index.ts';
    await new S3Store({ bucket: '${bucket}' }).get('${randomUUID()}');`;
  const env = { ...process.env, AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED: undefined };
  const output = await promisify(execFile)('node', ['--import', 'tsx', '--input-type=module', '-e', program], { env });
  expect(output).toEqual({ stdout: '', stderr: '' });
});

describe('expiry rules', () => {
  test('an S3 bucket without a lifecycle has none', async () => {
    expect(await (await setUp()).payloads.expiryRules()).toEqual([]);
  });

  test.runIf(onMinio)('are read from the S3 bucket', async () => {
    const Bucket = `rules-${randomUUID()}`;
    const { payloads, proxy } = await setUp('its own client', Bucket);
    const Rules = [{ ID: 'tidy', Status: 'Enabled' as const, Filter: { Prefix: 'orders/' }, Expiration: { Days: 7 } }];
    await proxy.client().send(new CreateBucketCommand({ Bucket }));
    await proxy
      .client()
      .send(new PutBucketLifecycleConfigurationCommand({ Bucket, LifecycleConfiguration: { Rules } }));
    expect(await payloads.expiryRules()).toEqual([{ id: 'tidy', prefix: 'orders/' }]);
  });

  test('are only those that would take a payload away', () => {
    const Status = 'Enabled';
    expect(
      expiring([
        { ID: 'off', Status: 'Disabled', Expiration: { Days: 1 } },
        { ID: 'parts', Status, AbortIncompleteMultipartUpload: { DaysAfterInitiation: 1 } },
        { ID: 'versions', Status, NoncurrentVersionExpiration: { NoncurrentDays: 1 } },
        { ID: 'markers', Status, Expiration: { ExpiredObjectDeleteMarker: true } },
        { ID: 'tagged', Status, Filter: { Tag: { Key: 'a', Value: 'b' } }, Expiration: { Days: 1 } },
        { ID: 'cheaper', Status, Transitions: [{ Days: 30, StorageClass: 'GLACIER_IR' }] },
        { ID: 'archive', Status, Prefix: 'a/', Transitions: [{ Days: 0, StorageClass: 'DEEP_ARCHIVE' }] },
        { ID: 'dated', Status, Filter: { And: { Prefix: 'b/' } }, Expiration: { Date: new Date(0) } },
        { ID: 'all', Status, Filter: {}, Expiration: { Days: 1 } },
      ]),
    ).toEqual([
      { id: 'archive', prefix: 'a/' },
      { id: 'dated', prefix: 'b/' },
      { id: 'all', prefix: '' },
    ]);
  });
});

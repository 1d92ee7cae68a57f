import { expect, test } from 'vitest';
import { client, create, proxiedClient, set } from './fixtures.ts';

const auth = 'queue:s3cret:with colon';
const unauthorized = { code: 'UNAUTHORIZED', message: expect.stringContaining('BUCKETLINE_ZOOKEEPER_AUTH') };

test.each([undefined, 'queue:wrong'])('auth %s is UNAUTHORIZED, also for a node that is missing', async (wrong) => {
  const owner = client({ auth });
  const stranger = client({ root: owner.root, auth: wrong });
  expect(await stranger.get('/missing')).toBeUndefined();
  await owner.ensure('/a');

  for (const path of ['/missing/below', '/a', '/']) {
    await expect(stranger.get(path)).rejects.toMatchObject(unauthorized);
    await expect(stranger.stat(path)).rejects.toMatchObject(unauthorized);
    await expect(stranger.children(path)).rejects.toMatchObject(unauthorized);
    await expect(stranger.commit([set(path)])).rejects.toMatchObject(unauthorized);
    await expect(stranger.ensure(path)).rejects.toMatchObject(unauthorized);
    await expect(stranger.remove(path)).rejects.toMatchObject(unauthorized);
  }
  await expect(stranger.clock()).rejects.toMatchObject(unauthorized);
  expect(await owner.children('/')).toEqual(['a']);
});

test('every node made with a password is closed to others, not only the root', async () => {
  const owner = client({ auth });
  await owner.ensure('/');
  await owner.commit([create('/a', 'private')]);
  await expect(client({ root: `${owner.root}/a` }).get('/')).rejects.toMatchObject(unauthorized);
});

test('calls that wait for a connection never overtake the password', async () => {
  const { zk, proxy } = await proxiedClient({ auth });
  for (const fault of [proxy.cut, proxy.expireSessions, proxy.cut]) {
    await fault();
    const nodes = await Promise.all(Array.from({ length: 20 }, () => zk.get('/')));
    expect(nodes).not.toContain(undefined);
  }
});

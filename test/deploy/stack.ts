import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { mkdir, readFile, writeFile } from 'node:fs/promises';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { basename, dirname, join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { CreateBucketCommand, S3Client } from '@aws-sdk/client-s3';
import { unzipSync } from 'fflate';
import { s3Proxy } from '../harness/s3-proxy.ts';
import { ACCOUNT, gatewayEvent, REGION, s3Event } from './events.ts';
import { hostFunction } from './function-host.ts';
import { missingRights } from './role.ts';
import { resourcesOf, scratchFolder } from './workspace.ts';

export const SESSION_TIMEOUT_MS = 3000;

/** Fills in a template's references as CloudFormation would, with new secrets. */
function resolver(template) {
  const secrets = {};
  const lookUp = (name: string) =>
    ({ 'AWS::AccountId': ACCOUNT, 'AWS::Region': REGION, 'AWS::Partition': 'aws' })[name] ??
    template.Parameters[name]?.Default ??
    name;
  const secret = (name: string) => {
    secrets[name] ??= randomBytes(template.Resources[name].Properties.GenerateSecretString.PasswordLength / 2).toString(
      'hex',
    );
    return secrets[name];
  };
  return JSON.parse(JSON.stringify(template), (_, value) => {
    if (value?.Ref) return lookUp(value.Ref);
    if (value?.['Fn::GetAtt']) return value['Fn::GetAtt'][0];
    if (typeof value?.['Fn::Sub'] !== 'string') return value;
    return value['Fn::Sub']
      .replace(/\$\{(.+?)\}/g, (_, name) => lookUp(name.replace('.Arn', '')))
      .replace(/\{\{resolve:secretsmanager:(\w+)\}\}/, (_, name) => secret(name));
  });
}

/**
 * Runs a packaged service on this machine, wired as its template says: the gateway's routes, each function's artifact,
 * environment and role, and the S3 notification. No schedule fires by itself, so a missing wake cannot go unseen.
 */
export async function startStack(packaged: { output: string; template }) {
  const template = resolver(packaged.template);
  const { BucketName, NotificationConfiguration } = template.Resources.Payloads.Properties;
  const [notification] = NotificationConfiguration.LambdaConfigurations;
  const { prefix, suffix } = Object.fromEntries(
    notification.Filter.S3Key.Rules.map(({ Name, Value }) => [Name, Value]),
  );
  await new S3Client({ forcePathStyle: true }).send(new CreateBucketCommand({ Bucket: BucketName }));

  const scratch = await scratchFolder();
  const functions: Record<string, ReturnType<typeof hostFunction>> = {};
  const proxies = [];
  const seen = { wakes: 0, calls: new Set<string>(), faults: [] as string[] };

  for (const [id, { Type, Properties }] of Object.entries<{ Type; Properties }>(template.Resources)) {
    if (Type !== 'AWS::Lambda::Function') continue;
    const folder = join(scratch.path, id);
    const zip = await readFile(join(packaged.output, basename(Properties.Code.S3Key)));
    for (const [name, bytes] of Object.entries(unzipSync(zip))) {
      await mkdir(dirname(join(folder, name)), { recursive: true });
      await writeFile(join(folder, name), bytes);
    }
    const statements = template.Resources[Properties.Role].Properties.Policies[0].PolicyDocument.Statement;
    const proxy = await s3Proxy();
    proxies.push(proxy);
    proxy.onRequest(async (request, forward) => {
      const missing = missingRights(statements, BucketName, request, await forward());
      seen.calls.add(`${Properties.Role} ${request.operation}`);
      seen.faults.push(...missing.map((right) => `${Properties.Role} lacks ${right}`));
      if (request.operation !== 'PutObject' || !request.key.startsWith(prefix) || !request.key.endsWith(suffix)) return;
      seen.wakes++;
      functions[notification.Function]
        .invoke(s3Event(BucketName, request.key))
        .catch((error) => seen.faults.push(error.message));
    });
    functions[id] = hostFunction({
      folder,
      name: Properties.FunctionName,
      handler: Properties.Handler,
      timeoutMs: Properties.Timeout * 1000,
      env: {
        ...Object.fromEntries(Object.entries(process.env).filter(([name]) => /^AWS_(?!SDK)/.test(name))),
        ...Properties.Environment.Variables,
        AWS_ENDPOINT_URL_S3: proxy.endpoint,
        BUCKETLINE_SESSION_TIMEOUT_MS: String(SESSION_TIMEOUT_MS),
      },
    });
  }

  const routes = resourcesOf(template, 'AWS::ApiGatewayV2::Route');
  const gateway = createServer(async (request, response) => {
    const asked = `${request.method} ${request.url.split('?')[0]}`;
    const { RouteKey, Target } =
      routes.find(({ RouteKey }) => new RegExp(`^${RouteKey.replace(/\{\w+\}/g, '[^/]+')}$`).test(asked)) ??
      routes.find(({ RouteKey }) => RouteKey === '$default');
    const host = functions[template.Resources[Target['Fn::Join'][1][1]].Properties.IntegrationUri];
    try {
      const reply = await host.invoke(gatewayEvent(request, await buffer(request), RouteKey));
      response
        .writeHead(reply.statusCode, reply.headers)
        .end(Buffer.from(reply.body ?? '', reply.isBase64Encoded ? 'base64' : 'utf8'));
    } catch (error) {
      response.writeHead(500).end(error.message);
    }
  });
  await once(gateway.listen(0, '127.0.0.1'), 'listening');

  const variables = Object.assign(
    {},
    ...resourcesOf(template, 'AWS::Lambda::Function').map(({ Environment }) => Environment.Variables),
  );
  return {
    url: `http://127.0.0.1:${(gateway.address() as AddressInfo).port}`,
    adminToken: variables.BUCKETLINE_ADMIN_TOKEN,
    signingSecret: variables.BUCKETLINE_SIGNING_SECRET,
    zookeeper: {
      servers: variables.BUCKETLINE_ZOOKEEPER,
      root: variables.BUCKETLINE_ROOT,
      auth: variables.BUCKETLINE_ZOOKEEPER_AUTH,
    },
    s3Bucket: BucketName,
    enqueue: functions.EnqueueLambdaFunction,
    api: functions.ApiLambdaFunction,
    drain: functions.DrainLambdaFunction,
    sweep: functions.SweepLambdaFunction,
    seen,
    async stop() {
      gateway.close();
      await Promise.all([
        ...Object.values(functions).map((host) => host.stop()),
        ...proxies.map((proxy) => proxy.close()),
      ]);
      await scratch.remove();
    },
  };
}

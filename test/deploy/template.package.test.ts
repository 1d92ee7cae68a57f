import { existsSync } from 'node:fs';
import { readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { unzipSync } from 'fflate';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { enqueueRoutes } from '../../lib/http/enqueue.ts';
import { embeddedMetrics } from '../../lib/lambda/sweep.ts';
import { TOOLS_BIN } from '../harness/minio.ts';
import { builtCopy, HEAVY_MS, packageService, resourcesOf, run, SETTINGS, serverless } from './workspace.ts';

const LOCALSTACK_SECRETS = {
  BUCKETLINE_TEST_ZOOKEEPER_AUTH: 'a:b',
  BUCKETLINE_TEST_ADMIN_TOKEN: 'token',
  BUCKETLINE_TEST_SIGNING_SECRET: 'secret',
};
const CA = '-----BEGIN CERTIFICATE-----\n';

let folder;
let stages;
let template;

beforeAll(async () => {
  folder = await builtCopy();
  // As an editor on Windows would save it.
  const lines = Object.entries({ ...SETTINGS, DEPLOY_ZOOKEEPER_CA: 'ca.pem' }).map((pair) => pair.join('='));
  await writeFile(join(folder.path, '.env.prod'), `\uFEFF${lines.join('\r\n\r\n')}`);
  await writeFile(join(folder.path, 'ca.pem'), CA);
  stages = {
    prod: await packageService(folder.path, 'prod', {}),
    dev: await packageService(folder.path, 'dev', {}),
    localstack: await packageService(folder.path, 'localstack', LOCALSTACK_SECRETS),
  };
  template = stages.prod.template;
}, HEAVY_MS);
afterAll(() => folder?.remove());

const functionsOf = (of = template) => resourcesOf(of, 'AWS::Lambda::Function');
const variablesOf = (name: string) => template.Resources[`${name}LambdaFunction`].Properties.Environment.Variables;

/** The findings for all the files, from one run, since it is slow to start. */
async function cfnLint(files: string[]) {
  // conda-forge's launcher is broken, so its Python is asked directly.
  const fromConda = [join(TOOLS_BIN, 'python'), '-c', 'from cfnlint.runner import main; main()'];
  const program = existsSync(join(TOOLS_BIN, 'cfn-lint')) ? fromConda : ['cfn-lint'];
  return JSON.parse(await run('/', [...program, '--format', 'json', '--non-zero-exit-code', 'none', '--', ...files]));
}

test(
  'cfn-lint accepts the template of every stage, and notices a broken one',
  async () => {
    const broken = join(folder.path, 'broken.json');
    await writeFile(broken, JSON.stringify(template).replace('"BucketEncryption"', '"BucketEncription"'));
    const findings = await cfnLint([...Object.values(stages).map(({ templateFile }) => templateFile), broken]);
    expect(findings.filter(({ Filename }) => !Filename.endsWith('broken.json'))).toEqual([]);
    expect(JSON.stringify(findings)).toContain('BucketEncription');
  },
  HEAVY_MS,
);

test("a stage's settings come from its own file, and no two stages share a root or an S3 bucket", () => {
  expect(template.Parameters.ZooKeeper.Default).toBe(SETTINGS.DEPLOY_ZOOKEEPER);
  expect(template.Parameters.Subnets.Default).toBe(SETTINGS.DEPLOY_SUBNETS);
  expect(stages.dev.template.Parameters.ZooKeeper).not.toHaveProperty('Default');
  for (const name of ['BUCKETLINE_ROOT', 'BUCKETLINE_S3_BUCKET']) {
    const values = Object.values(stages).flatMap((stage) =>
      functionsOf(stage.template).map(({ Environment }) => JSON.stringify(Environment.Variables[name])),
    );
    expect(new Set(values).size).toBe(3);
  }
});

test('a deploy without its settings stops at once and names each', async () => {
  await expect(serverless(folder.path, ['deploy', '--stage', 'bare'], { DEPLOY_VPC: 'vpc-1' })).rejects.toThrow(
    /Set DEPLOY_ZOOKEEPER in \.env\.bare.*\n.*DEPLOY_SUBNETS.*\n.*DEPLOY_ROUTE_TABLES/,
  );
});

test('each function is one small file, with the certificate of a private authority if one is set', async () => {
  expect(functionsOf()).toHaveLength(4);
  for (const name of ['enqueue', 'api', 'drain', 'sweep']) {
    const zip = await readFile(join(stages.prod.output, `${name}.zip`));
    const files = unzipSync(zip);
    expect(Object.keys(files)).toEqual([`functions/${name}.mjs`, 'zookeeper-ca.pem']);
    expect(zip.length).toBeLessThan(700_000);
  }
  expect(variablesOf('Drain').NODE_EXTRA_CA_CERTS).toBe('/var/task/zookeeper-ca.pem');
});

test('secrets are only referred to, and each function gets only those that it uses', () => {
  const secretsOf = (name: string) =>
    Object.entries(variablesOf(name))
      .filter(([variable]) => /AUTH|TOKEN|SECRET/.test(variable))
      .map(([variable, value]) => {
        expect(value['Fn::Sub']).toMatch(/^(bucketline:)?\{\{resolve:secretsmanager:\$\{\w+\}\}\}$/);
        return variable.replace('BUCKETLINE_', '');
      });
  expect(['Enqueue', 'Api', 'Drain', 'Sweep'].map(secretsOf)).toEqual([
    ['ZOOKEEPER_AUTH', 'ADMIN_TOKEN'],
    ['ZOOKEEPER_AUTH', 'ADMIN_TOKEN'],
    ['ZOOKEEPER_AUTH', 'SIGNING_SECRET'],
    ['ZOOKEEPER_AUTH'],
  ]);
});

test('the S3 bucket is private and encrypted, outlives the stack, and expires nothing', () => {
  const { DeletionPolicy, UpdateReplacePolicy, Properties } = template.Resources.Payloads;
  expect([DeletionPolicy, UpdateReplacePolicy]).toEqual(['RetainExceptOnCreate', 'Retain']);
  expect(Object.values(Properties.PublicAccessBlockConfiguration)).toEqual([true, true, true, true]);
  expect(Properties.BucketEncryption).toBeDefined();
  expect(JSON.stringify(Properties.LifecycleConfiguration)).not.toMatch(/Expiration|Transition/);
});

test('every function is in the VPC, has a role of its own with no wildcard, and has logs that expire', () => {
  for (const { VpcConfig } of functionsOf()) expect(JSON.stringify(VpcConfig.SubnetIds)).toContain('{"Ref":"Subnets"}');
  expect(new Set(functionsOf().map(({ Role }) => JSON.stringify(Role))).size).toBe(4);
  const statements = resourcesOf(template, 'AWS::IAM::Role').flatMap(
    ({ Policies }) => Policies[0].PolicyDocument.Statement,
  );
  expect(statements.filter(({ Action, Resource }) => `${Action}`.includes('*') || Resource === '*')).toEqual([]);
  expect(resourcesOf(template, 'AWS::Logs::LogGroup').map(({ RetentionInDays }) => RetentionInDays)).toEqual([
    30, 30, 30, 30,
  ]);
  expect(template.Resources.DrainLambdaFunction.Properties.RecursiveLoop).toBe('Allow');
});

test('every function that sweeps or takes messages may also write, copy, delete and give up a multipart upload', () => {
  for (const role of ['ApiRole', 'DrainRole', 'SweepRole']) {
    const { Statement } = template.Resources[role].Properties.Policies[0].PolicyDocument;
    expect(Statement.flatMap(({ Action }) => Action)).toEqual(
      expect.arrayContaining(
        ['GetObject', 'PutObject', 'DeleteObject', 'AbortMultipartUpload', 'ListBucket'].map((name) => `s3:${name}`),
      ),
    );
  }
});

test('both gateways send the enqueue function exactly the routes that it serves', () => {
  const routes = resourcesOf(template, 'AWS::ApiGatewayV2::Route').filter(({ Target }) =>
    JSON.stringify(Target).includes('Enqueue'),
  );
  const served = enqueueRoutes.map(({ method, path }) => `${method} ${path}`).sort();
  expect(routes.map(({ RouteKey }) => RouteKey).sort()).toEqual(served);

  const rest = stages.localstack.template;
  const pathOf = ({ Ref }) =>
    Ref ? `${pathOf(rest.Resources[Ref].Properties.ParentId)}/${rest.Resources[Ref].Properties.PathPart}` : '';
  const methods = resourcesOf(rest, 'AWS::ApiGateway::Method').filter(({ Integration }) =>
    JSON.stringify(Integration).includes('Enqueue'),
  );
  expect(methods.map(({ HttpMethod, ResourceId }) => `${HttpMethod} ${pathOf(ResourceId)}`).sort()).toEqual(served);
  expect(rest.Resources.ApiGatewayRestApi.Properties.BinaryMediaTypes).toEqual(['*/*']);
});

test('the alarms watch exactly the metrics that the sweep function reports', () => {
  const [{ Namespace, Dimensions, Metrics }] = embeddedMetrics([], 'sweep', 0)._aws.CloudWatchMetrics;
  const alarms = resourcesOf(template, 'AWS::CloudWatch::Alarm').filter((alarm) => alarm.Namespace === Namespace);
  expect(alarms.map(({ MetricName }) => MetricName).sort()).toEqual(Metrics.map(({ Name }) => Name).sort());
  for (const alarm of alarms) {
    expect(alarm.Dimensions).toEqual(Dimensions[0].map((Name) => ({ Name, Value: { Ref: 'SweepLambdaFunction' } })));
  }
});

test('the compose file is valid, has an ensemble of three, and opens no port beyond loopback', async () => {
  const config = async (...profile: string[]) =>
    JSON.parse(await run(folder.path, ['docker-compose', ...profile, 'config', '--format', 'json'])).services;
  expect(Object.keys(await config())).toEqual(['localstack', 'zookeeper']);
  const all = await config('--profile', '*');
  expect([1, 2, 3].map((id) => all[`zookeeper-${id}`].environment.ZOO_MY_ID)).toEqual(['1', '2', '3']);
  expect(new Set(Object.values(all).flatMap(({ ports = [] }) => ports.map(({ host_ip }) => host_ip)))).toEqual(
    new Set(['127.0.0.1']),
  );
});

test('actionlint accepts the workflow', async () => {
  expect(await run(folder.path, ['actionlint', '.github/workflows/ci.yml'])).toBe('');
});

import { quote } from '../../lib/core/input.ts';

const REQUIRED = {
  DEPLOY_ZOOKEEPER: "the ensemble's addresses, as host:port,host:port",
  DEPLOY_VPC: 'the id of a VPC that reaches the ensemble',
  DEPLOY_SUBNETS: 'the ids of private subnets in it, with commas between them',
  DEPLOY_ROUTE_TABLES: 'the ids of their route tables, or "none" if they already reach S3',
};

/** What stands in the way of a deploy, found before anything is made in AWS. */
export function faultsOf(stage: string, env: NodeJS.ProcessEnv): string[] {
  if (stage === 'localstack') {
    return env.AWS_ENDPOINT_URL ? [] : ['The stage "localstack" is not for AWS. Run: npm run test:localstack'];
  }
  const faults = Object.entries(REQUIRED)
    .filter(([name]) => !env[name]?.trim())
    .map(([name, meaning]) => `Set ${name} in .env.${stage} to ${meaning}.`);
  if (!/^[a-z0-9][a-z0-9-]{0,19}$/.test(stage)) {
    faults.push(
      `The stage ${quote(stage)} becomes part of an S3 bucket's name. Use up to 20 small letters, digits and hyphens.`,
    );
  }
  return faults;
}

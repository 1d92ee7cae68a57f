import { spawn } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { createServer, type ServerResponse } from 'node:http';
import type { AddressInfo } from 'node:net';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { json } from 'node:stream/consumers';
import { gate } from '../push/target.ts';

export interface FunctionSettings {
  /** The unzipped artifact. */
  folder: string;
  name: string;
  handler: string;
  timeoutMs: number;
  env: Record<string, string>;
}

/** Lambda, for one function: a process for each invocation that runs at once, frozen with SIGSTOP in between. */
export function hostFunction(settings: FunctionSettings) {
  const instances: Promise<Instance>[] = [];
  const frozen: Instance[] = [];
  const logs: string[] = [];
  const running = new Set<Promise<unknown>>();

  async function invokeOnce(event: unknown, timeoutMs: number) {
    if (frozen.length === 0) instances.push(startInstance(settings, logs));
    const instance = frozen.pop() ?? (await instances.at(-1));
    const { outcome, body } = await instance.invoke(event, timeoutMs);
    frozen.push(instance);
    if (outcome === 'error') throw new Error(`${settings.name} failed: ${body.errorMessage}`);
    return body;
  }

  return {
    logs,
    coldStarts: () => instances.length,
    running: () => running.size,
    invoke(event: unknown, timeoutMs = settings.timeoutMs) {
      const invocation = invokeOnce(event, timeoutMs).finally(() => running.delete(invocation));
      running.add(invocation);
      return invocation;
    },
    stop: () => Promise.all(instances.map(async (instance) => (await instance).stop())),
  };
}

type Instance = Awaited<ReturnType<typeof startInstance>>;

async function startInstance({ folder, name, handler, env }: FunctionSettings, logs: string[]) {
  let asking = gate();
  let next: ServerResponse;
  let result;
  const runtimeApi = createServer({ requestTimeout: 0 }, async (request, response) => {
    const step = request.url.split('/').at(-1);
    if (step === 'next') {
      next = response;
      asking.open();
    } else {
      result = { outcome: step, body: await json(request) };
      response.writeHead(202).end();
    }
  });
  await once(runtimeApi.listen(0, '127.0.0.1'), 'listening');

  const child = spawn(process.execPath, [join(import.meta.dirname, 'bootstrap.js')], {
    cwd: folder,
    stdio: ['ignore', 'pipe', 'pipe'],
    env: {
      ...env,
      AWS_LAMBDA_RUNTIME_API: `127.0.0.1:${(runtimeApi.address() as AddressInfo).port}`,
      AWS_LAMBDA_FUNCTION_NAME: name,
      LAMBDA_TASK_ROOT: folder,
      _HANDLER: handler,
    },
  });
  for (const input of [child.stdout, child.stderr]) createInterface({ input }).on('line', (line) => logs.push(line));
  const ended = once(child, 'close');
  const ready = async () => {
    if (await Promise.race([asking.opened, ended]))
      throw new Error(`${name} ended or timed out:\n${logs.slice(-20).join('\n')}`);
  };

  return {
    async invoke(event: unknown, timeoutMs: number) {
      await ready();
      asking = gate();
      next.writeHead(200, {
        'lambda-runtime-aws-request-id': randomUUID(),
        'lambda-runtime-deadline-ms': Date.now() + timeoutMs,
        'lambda-runtime-invoked-function-arn': `arn:aws:lambda:us-east-1:123456789012:function:${name}`,
      });
      next.end(JSON.stringify(event));
      child.kill('SIGCONT');
      const timer = setTimeout(() => child.kill('SIGKILL'), timeoutMs);
      await ready().finally(() => clearTimeout(timer));
      child.kill('SIGSTOP');
      return result;
    },
    async stop() {
      child.kill('SIGKILL');
      await ended;
      runtimeApi.close();
    },
  };
}

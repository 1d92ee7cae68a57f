// The page's script is the source of these functions, end to end. So each file here declares nothing but types and
// exported functions, and imports only from its neighbours, under the same names.

export * from './api.ts';
export * from './app.ts';
export * from './causes.ts';
export * from './chart.ts';
export * from './coordination.ts';
export * from './dom.ts';
export * from './format.ts';
export * from './listings.ts';
export * from './parts.ts';
export * from './platform.ts';
export * from './queue.ts';
export * from './queues.ts';
export * from './shell.ts';

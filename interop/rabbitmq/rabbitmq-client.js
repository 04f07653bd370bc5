// A peer on rabbitmq-client. Usage: node rabbitmq-client.js ROLE URL EXCHANGE-OR-QUEUE
import { Connection } from 'rabbitmq-client'
import { report, untilDismissed } from './report.js'

const [role, url] = process.argv.slice(2)
const rabbit = new Connection(url)

const bodies = ['héllo, wörld', { id: 7, tags: ['a', 'b'] }, Buffer.from([0, 255, 128, 10])]

// describe shows how the library decoded a body.
function describe(body) {
  if (Buffer.isBuffer(body)) return `binary ${body.toString('hex')}`
  return typeof body === 'string' ? `string ${body}` : `json ${JSON.stringify(body)}`
}

async function consume(options, handler) {
  const consumer = rabbit.createConsumer({ concurrency: 1, ...options }, handler)
  await new Promise((resolve, reject) => consumer.once('ready', resolve).once('error', reject))
  report('ready')
  await untilDismissed()
  await consumer.close()
}

const topicExchange = (exchange) => [{ exchange, type: 'topic', durable: true }]

const roles = {
  async publish(exchange) {
    const publisher = rabbit.createPublisher({ confirm: true, exchanges: topicExchange(exchange) })
    for (const body of bodies) {
      await publisher.send({ exchange, routingKey: 'users.visit', headers: { source: 'node', visits: 3 } }, body)
    }
    await publisher.close()
  },

  subscribe: (exchange) =>
    consume(
      {
        queue: 'user-events',
        queueOptions: { durable: true },
        exchanges: topicExchange(exchange),
        queueBindings: [{ exchange, routingKey: 'users.*' }],
      },
      (message) => report(`${message.routingKey} ${message.headers.source} ${describe(message.body)}`),
    ),

  serve: (queue) => consume({ queue, queueOptions: { durable: true } }, (request, reply) => reply(request.body)),

  async call(queue) {
    const client = rabbit.createRPCClient({ confirm: true })
    const replies = await Promise.all(bodies.map((body) => client.send(queue, body)))
    for (const reply of replies) report(describe(reply.body))
    await client.close()
  },
}

await roles[role](...process.argv.slice(4))
await rabbit.close()

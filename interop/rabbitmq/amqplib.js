// A peer on amqplib, with a non-durable work queue. Usage: node amqplib.js ROLE URL
import amqp from 'amqplib'
import { report, untilDismissed } from './report.js'

const [role, url] = process.argv.slice(2)
const connection = await amqp.connect(url)
const channel = await connection.createConfirmChannel()
await channel.assertQueue('hello', { durable: false })

const roles = {
  async send() {
    for (let n = 1; n <= 20; n++) {
      channel.sendToQueue('hello', Buffer.from(JSON.stringify({ n, task: 'résumé' })))
    }
    await channel.waitForConfirms()
  },

  async work() {
    report('ready')
    await channel.consume('hello', (message) => {
      const job = JSON.parse(message.content)
      report(`${job.n} ${job.task}`)
      channel.ack(message)
    })
    await untilDismissed()
  },
}

await roles[role]()
await channel.close()
await connection.close()

// A Socket.IO client that the Go tests steer: node client.js URL TRANSPORTS.
// Each line of input is a command and its arguments, and each line of output an
// event and its argument. In both, {"bytes": BASE64} stands for a Buffer.

import { createHmac, randomUUID } from 'node:crypto'
import { createInterface } from 'node:readline'
import { io } from 'socket.io-client'

const [url, transports] = process.argv.slice(2)
const socket = io(url, { transports: transports.split(','), reconnectionDelay: 20, reconnectionDelayMax: 100 })

function hideBuffers(key, value) {
  return Buffer.isBuffer(this[key]) ? { bytes: this[key].toString('base64') } : value
}
const showBuffers = (_, value) => (typeof value?.bytes === 'string' ? Buffer.from(value.bytes, 'base64') : value)
const report = (event, arg) => console.log(JSON.stringify([event, arg], hideBuffers))

const chunkUnits = 256 * 1024
const transfers = new Map()
const relays = new Map()

function receive(event, arg) {
  if (relays.has(event)) {
    socket.emit('PRODUCE', { ...relays.get(event), message: arg.message })
  } else if (event !== 'CONSUME_CHUNK') {
    report(event, arg)
  } else {
    const parts = transfers.get(arg.transferId) ?? []
    transfers.set(arg.transferId, parts)
    parts[arg.index] = arg.data
    if (Object.keys(parts).length === arg.total) receive(arg.event, JSON.parse(parts.join('')))
  }
}

socket.onAny(receive)
socket.on('connect', () => report('connect', {}))
socket.on('disconnect', (reason) => report('disconnect', { reason, reconnects: socket.active }))

const commands = {
  emit: (event, arg) => socket.emit(event, arg),

  ping: async () => report('answer', JSON.parse(await socket.emitWithAck('PING', {}))),

  // sign takes a flat body, whose canonical form is then its keys in order.
  async sign(secret, event, body) {
    const [timestamp, nonce] = [Date.now(), randomUUID()]
    const text = [event, timestamp, nonce, JSON.stringify(body, Object.keys(body).sort())].join('\n')
    const signature = createHmac('sha256', secret).update(text).digest('hex')
    report('answer', await socket.emitWithAck(event, { body, proof: { timestamp, nonce, signature } }))
  },

  produceInChunks(envelope) {
    const [text, transferId] = [JSON.stringify(envelope), randomUUID()]
    const total = Math.ceil(text.length / chunkUnits)
    for (let index = 0; index < total; index++) {
      socket.emit('PRODUCE_CHUNK', { transferId, index, total, data: text.slice(index * chunkUnits, (index + 1) * chunkUnits) })
    }
  },

  // relay publishes again the messages that arrive as event.
  relay: (event, envelope) => relays.set(event, envelope),

  async awaitTransport(name) {
    const { engine } = socket.io
    if (engine.transport.name !== name) await new Promise((resolve) => engine.once('upgrade', resolve))
    report('transport', engine.transport.name)
  },

  async awaitPings(count) {
    for (let i = 0; i < count; i++) await new Promise((resolve) => socket.io.once('ping', resolve))
    report('pings', count)
  },
}

for await (const line of createInterface({ input: process.stdin })) {
  const [command, ...args] = JSON.parse(line, showBuffers)
  await commands[command](...args)
}
socket.disconnect()

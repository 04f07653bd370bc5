package server

import (
	"errors"
	"iter"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// An outbox holds, in order, what a client has yet to be sent. Putting never
// blocks, so it is safe under any lock; a client that falls too far behind is
// dropped instead.
type outbox struct {
	items driver.Inbox[outItem]
	bytes atomic.Int64
	wake  chan struct{}
	// The heartbeat's ping goes ahead of the items, or a client that is working
	// through a backlog would have nothing to answer.
	pingDue atomic.Bool
}

// An outItem is one of a frame, a message under an event name, an intake with
// messages to pull, a ping, or the end.
type outItem struct {
	frame   []byte
	message *message
	event   string
	intake  *intake
	cost    int32
	whole   bool // never send the message in chunks
	ping    bool
	last    bool
}

// itemCost is about the memory of an item, apart from its bytes.
const itemCost = 128

// Ready implements driver.StreamListener.
func (o *outbox) Ready() {
	select {
	case o.wake <- struct{}{}:
	default:
	}
}

// Ended implements driver.StreamListener.
func (o *outbox) Ended(error) {}

var errTooSlow = errors.New("the client is too far behind in reading; see the server's max_output_bytes")

// put queues an item that keeps size bytes alive. An empty outbox takes any one.
func (c *client) put(item outItem, size int) {
	item.cost = int32(size + itemCost)
	if before := c.out.bytes.Add(int64(item.cost)) - int64(item.cost); before <= int64(c.server.limits.MaxOutputBytes) {
		c.out.items.Put(item)
	} else if c.life.Err() == nil {
		c.server.refused(reasonSlow)
		c.log.Warn("dropping a client", zap.Error(errTooSlow))
		c.end(errTooSlow)
		c.abort()
	}
}

func (c *client) send(frame []byte) { c.put(outItem{frame: frame}, len(frame)) }

func (c *client) sendClose() { c.put(outItem{frame: []byte{sio.Close}, last: true}, 0) }

func (c *client) emit(name string, arg any) {
	c.send(sio.AppendEvent(nil, sio.NoAck, name, encode(arg)))
}

// answer replies to e's ack id, if it has one.
func (c *client) answer(e event, reply any) {
	if e.ackID != sio.NoAck {
		c.send(sio.AppendAck(nil, e.ackID, encode(reply)))
	}
}

// A batch is the frames of one write.
type batch struct {
	data []byte
	ends []frameEnd
	last bool // nothing follows
}

type frameEnd struct {
	offset int
	binary bool
}

// batchSize is when a batch takes no further item.
const batchSize = 96 << 10

var batches = sync.Pool{New: func() any { return new(batch) }}

func (b *batch) full() bool { return len(b.data) >= batchSize }

// endFrame makes a frame of what has been appended to data since the last.
func (b *batch) endFrame(binary bool) { b.ends = append(b.ends, frameEnd{len(b.data), binary}) }

func (b *batch) add(frame []byte, binary bool) {
	b.data = append(b.data, frame...)
	b.endFrame(binary)
}

func (b *batch) frames() iter.Seq2[[]byte, bool] {
	return func(yield func(frame []byte, binary bool) bool) {
		start := 0
		for _, end := range b.ends {
			if !yield(b.data[start:end.offset], end.binary) {
				return
			}
			start = end.offset
		}
	}
}

func (b *batch) recycle() {
	if cap(b.data) <= 4*batchSize {
		*b = batch{data: b.data[:0], ends: b.ends[:0]}
		batches.Put(b)
	}
}

// collect returns the next frames to send, or nil if there are none yet. The
// caller holds c.collecting, and recycles the batch.
func (c *client) collect() *batch {
	b, delivered, ping := batches.Get().(*batch), 0, c.out.pingDue.Swap(false)
	for !b.full() && !b.last {
		item, ok := c.out.items.Take()
		if !ok {
			break
		}
		c.out.bytes.Add(-int64(item.cost))
		switch {
		case item.frame != nil:
			b.add(item.frame, false)
			b.last = item.last
		case item.ping:
			ping = true
		case c.dismissed.Load(): // it may have lost the right to messages
		case item.intake != nil:
			n, needsReceipt := c.deliveries.pull(item.intake, b)
			delivered, ping = delivered+n, ping || needsReceipt
		case !item.message.isStale():
			b.addMessage(item.event, item.message, tracking{}, item.whole, c.server.limits.MaxJSONDepth)
			delivered++
		}
	}
	if ping && !b.last {
		c.deliveries.countPing()
		b.add([]byte{sio.Ping}, false)
	}
	if delivered > 0 {
		c.admitted().realm.delivered.Add(uint64(delivered))
	}
	if len(b.ends) == 0 {
		b.recycle()
		return nil
	}
	return b
}

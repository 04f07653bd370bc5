package ext

import (
	"context"
	"runtime"
	"slices"
	"sync"

	"github.com/coder/websocket"

	"github.com/ferrymq/ferry/transport/driver"
)

// An outbox gathers frames while the writer is busy. So writes grow with the
// load, and no frame waits for company.
type outbox struct {
	wake chan struct{}

	mu   sync.Mutex
	buf  *Buffer       // nil while there are no frames
	room chan struct{} // if not nil, closed when the writer takes buf

	// A run of acknowledgements that may yet grow.
	acks      Settle
	ackStream uint64

	// The last Publish frame, which may yet grow if it asked for no answer and
	// nothing follows it in buf.
	publish struct {
		start, end, records int
		mandatory           bool
	}
}

func (o *outbox) buffer() *Buffer {
	if o.buf == nil {
		o.buf = NewBuffer()
	}
	return o.buf
}

// sealed returns the buffer with the run of acknowledgements in it.
func (o *outbox) sealed() *Buffer {
	b := o.buffer()
	if o.acks.Count > 0 {
		b.B = appendSettle(b.B, o.ackStream, &o.acks)
		o.acks.Count = 0
	}
	return b
}

// WriteNow sends a frame of the handshake.
func (c *Conn) WriteNow(t Type, body Body) error { return c.write(Append(nil, t, 0, body)) }

// Send queues a frame without blocking. Frames leave in the order of the calls
// to Send and its like. Once Err is set they are dropped.
func (c *Conn) Send(t Type, id uint64, body Body) {
	c.SendEncoded(func(dst []byte) []byte { return Append(dst, t, id, body) })
}

// SendEncoded is Send for the frames that encode appends, under a lock.
func (c *Conn) SendEncoded(encode func(dst []byte) []byte) {
	c.out.mu.Lock()
	if c.Err() == nil {
		b := c.out.sealed()
		b.B = encode(b.B)
	}
	c.out.mu.Unlock()
	c.Wake()
}

// Publish is Send for the message of b at start, and as many more as fit the
// frame and maxBody. It returns how many it took, and the bytes that they add
// to the window. With ID 0 they may join the frame before, so that the server
// routes a flood of single messages in batches.
func (c *Conn) Publish(id uint64, b *driver.Batch, start, maxBody int) (count, size int) {
	o, msgs := &c.out, b.Messages[start:]
	o.mu.Lock()
	defer o.mu.Unlock()
	buf, frame := o.sealed(), &o.publish
	buf.Reserve(len(msgs[0].Body) + 1<<10)
	dst, before := buf.B, len(buf.B)
	full := func() bool { return frame.records == MaxRecords || len(dst)-frame.start >= BatchSize }
	if id != 0 || frame.end == 0 || frame.end != before || frame.mandatory != b.Mandatory || full() {
		frame.start, frame.records, frame.mandatory = before, 0, b.Mandatory
		dst = BeginPublish(dst, id, b.Mandatory)
		c.Wake()
	}
	for count < len(msgs) && (count == 0 || len(msgs[count].Body) <= maxBody && !full()) {
		dst = AppendRecord(dst, &msgs[count], b.From)
		count++
		frame.records++
	}
	if frame.end = 0; c.Err() == nil {
		if buf.B = End(dst, frame.start); id == 0 {
			frame.end = len(dst)
		}
	}
	return count, len(dst) - before
}

// Settle is Send for a settlement. Acknowledgements of consecutive tags share
// a frame.
func (c *Conn) Settle(stream uint64, s driver.Settlement) {
	o := &c.out
	o.mu.Lock()
	defer o.mu.Unlock()
	switch run := &o.acks; {
	case c.Err() != nil:
	case s.Outcome != driver.Ack:
		b := o.sealed()
		b.B = appendSettle(b.B, stream, &Settle{Settlement: s, Count: 1})
		c.Wake()
	case run.Count > 0 && run.Count < MaxPrefetch && o.ackStream == stream && run.Tag+uint64(run.Count) == s.Tag:
		run.Count++
	default:
		o.sealed()
		o.ackStream, o.acks = stream, Settle{Settlement: s, Count: 1}
		c.Wake()
	}
}

// Wake has the writer look for work. It does not block.
func (c *Conn) Wake() {
	select {
	case c.out.wake <- struct{}{}:
	default:
	}
}

// WaitForRoom waits while more than Options.Backlog bytes are queued, and
// then returns Err.
func (c *Conn) WaitForRoom() error {
	for o := &c.out; c.Err() == nil; {
		o.mu.Lock()
		if o.buf == nil || len(o.buf.B) <= c.opts.Backlog {
			o.mu.Unlock()
			break
		}
		if o.room == nil {
			o.room = make(chan struct{})
		}
		room := o.room
		o.mu.Unlock()
		select {
		case <-room:
		case <-c.Done():
		}
	}
	return c.Err()
}

func (c *Conn) writeLoop() {
	for {
		select {
		case <-c.out.wake:
		case <-c.Done():
			return
		}
		// The goroutine that woke the writer often has others behind it, ready
		// to send too. Letting them run first costs nothing when there are none.
		runtime.Gosched()

		b := c.take()
		if c.opts.Fill != nil && c.Err() == nil {
			b.B = c.opts.Fill(b.B)
		}
		if err := c.write(b.B); err != nil {
			c.Drop(err)
			return
		}
		b.Free()
	}
}

func (c *Conn) take() *Buffer {
	o := &c.out
	o.mu.Lock()
	defer o.mu.Unlock()
	select {
	case <-o.wake: // this write answers it
	default:
	}
	if o.room != nil {
		close(o.room)
	}
	b := o.sealed()
	o.buf, o.room, o.publish.end = nil, nil, 0
	return b
}

func (c *Conn) write(b []byte) error {
	c.writing.Store(true)
	defer c.writing.Store(false)
	for message := range slices.Chunk(b, MaxMessageSize) {
		if err := c.socket.Write(context.Background(), websocket.MessageBinary, message); err != nil {
			return err
		}
		c.wrote.Store(true)
	}
	return nil
}

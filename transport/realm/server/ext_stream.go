package server

import (
	"cmp"
	"fmt"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/internal/validate"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/ext"
)

// An extStream passes a broker stream's messages to the client, and the
// client's settlements back.
type extStream struct {
	extFeed
	client *extClient
	id     uint64
	source ext.Source
	stream *broker.Stream

	credit    atomic.Int64 // if the source is Credited
	unsettled atomic.Int64 // if it is not
}

func (c *extClient) consume(f ext.Frame) (ext.Body, error) {
	s := &extStream{client: c, id: f.ID}
	src := &s.source
	if err := f.Decode(src); err != nil {
		return nil, err
	}
	if err := cmp.Or(c.permitConsume(src.Kind), checkSource(src), c.roomForSubscription()); err != nil {
		return nil, err
	}
	var err error
	s.stream, err = c.session.Consume(broker.Source{
		Queue: src.Queue, Kind: src.Kind, Pattern: src.Pattern, From: src.From, Prefetch: src.Prefetch,
		Volatile: src.Volatile, Unattended: true,
	}, s)
	if err != nil {
		return nil, err
	}
	s.credit.Store(int64(src.Prefetch))
	c.handles[s.id] = s
	if !src.Credited() {
		c.intake.add(s.stream)
	}
	c.feeds.open(&s.extFeed, s.pull)
	if c.holdsConsumerName(src.Consumer) {
		c.peer.announceSubscription(src.Consumer, src.From, src.Pattern)
	}
	return new(ext.Text(s.stream.Queue())), nil
}

func checkSource(src *ext.Source) error {
	binds := src.Kind == driver.Durable || src.Kind == driver.Temporary
	switch {
	case src.Prefetch < 1 || src.Prefetch > ext.MaxPrefetch:
		return validate.Errorf("Prefetch is %d; it must be between 1 and %d", src.Prefetch, ext.MaxPrefetch)
	case (src.Queue == "") != (src.Kind == driver.Replies):
		return validate.Errorf("a stream names its queue, unless it is for replies")
	case src.Pattern == "" && src.From == "":
		return validate.Name("Queue", src.Queue)
	case !binds:
		return validate.Errorf("an Existing queue, or one for replies, takes no Topic or From")
	}
	return cmp.Or(validate.Name("Queue", src.Queue), validate.Pattern(src.Pattern), validate.Name("From", src.From))
}

func (c *extClient) get(f ext.Frame) (ext.Body, error) {
	queue, err := c.queueFor(f, mayConsume, "consume")
	if err = cmp.Or(err, c.roomForSubscription()); err != nil {
		return nil, err
	}
	d, stream, err := c.session.Get(queue)
	if err != nil {
		return nil, err
	}
	s := &extStream{client: c, id: f.ID, stream: stream}
	c.handles[s.id] = s
	s.sent(1)
	c.conn.SendEncoded(func(dst []byte) []byte {
		return ext.End(appendDelivery(ext.Begin(dst, ext.TypeDeliver, s.id), d), len(dst))
	})
	return new(ext.Number(d.Remaining)), nil
}

func appendDelivery(dst []byte, d broker.Delivery) []byte {
	return ext.AppendDelivery(dst, ext.Delivery{Tag: d.Tag, Attempt: d.Attempt, Redelivered: d.Redelivered}, d.Record)
}

// Ready implements driver.StreamListener.
func (s *extStream) Ready() { s.client.feeds.ready(&s.extFeed) }

// Ended implements driver.StreamListener.
func (s *extStream) Ended(err error) { s.client.conn.Send(ext.TypeEnded, s.id, ext.NewError(err)) }

// pull appends one frame of what the stream has.
func (s *extStream) pull(dst []byte) (_ []byte, more bool) {
	start, count, most := len(dst), int64(0), s.credit.Load()
	dst = ext.Begin(dst, ext.TypeDeliver, s.id)
	for ; count < most && len(dst)-start < ext.BatchSize; count++ {
		d, ok := s.stream.Next()
		if !ok {
			most = -1
			break
		}
		dst = appendDelivery(dst, d)
	}
	// What an ended session held has gone back to its queue.
	if count == 0 || s.client.dismissed() {
		return dst[:start], false
	}
	s.sent(count)
	return ext.End(dst, start), most > 0
}

func (s *extStream) sent(count int64) {
	s.client.grant.realm.delivered.Add(uint64(count))
	if s.source.Credited() {
		s.credit.Add(-count)
	} else {
		s.unsettled.Add(count)
		s.client.unsettled.Add(count)
	}
}

func (s *extStream) forget(count int64) {
	s.unsettled.Add(-count)
	s.client.unsettled.Add(-count)
}

func (s *extStream) release() {
	s.client.feeds.close(&s.extFeed)
	s.client.intake.remove(s.stream)
	s.stream.Close()
	s.forget(s.unsettled.Load())
}

// streamFor finds a stream. It is nil if the client has released it, which a
// frame may race with.
func (c *extClient) streamFor(id uint64) *extStream {
	s, _ := c.handles[id].(*extStream)
	return s
}

func (c *extClient) cancel(f ext.Frame) (ext.Body, error) {
	var id ext.Number
	if err := f.Decode(&id); err != nil {
		return nil, err
	}
	s := c.streamFor(uint64(id))
	if s == nil {
		return nil, nil
	}
	c.feeds.close(&s.extFeed)
	s.stream.Cancel()
	// What the broker has given the stream goes ahead of the answer.
	b := ext.NewBuffer()
	defer b.Free()
	for more := true; more && c.conn.WaitForRoom() == nil; {
		b.B, more = s.pull(b.B[:0])
		c.conn.SendEncoded(func(dst []byte) []byte { return append(dst, b.B...) })
	}
	return nil, c.live()
}

func (c *extClient) settle(f ext.Frame) error {
	run, err := f.Settle()
	s := c.streamFor(f.ID)
	switch {
	case err != nil || s == nil:
		return err
	case int64(run.Count) > s.unsettled.Load():
		return fmt.Errorf("%w: a settlement is for more deliveries than its stream holds", ext.ErrProtocol)
	case run.Outcome == driver.Retry && (run.Delay < time.Millisecond || run.Delay > validate.MaxDuration):
		return fmt.Errorf("%w: a retry's delay must be between a millisecond and ten years", ext.ErrProtocol)
	case len(run.Reason) > driver.MaxReasonSize || !utf8.ValidString(run.Reason):
		return fmt.Errorf("%w: a dead letter's reason must be UTF-8 of at most %d bytes", ext.ErrProtocol, driver.MaxReasonSize)
	}
	const chunk = 1024 // bounds the scratch space, and the time under the broker's lock
	for left := run.Count; left > 0; left -= chunk {
		c.settlements = c.settlements[:0]
		for range min(left, chunk) {
			c.settlements = append(c.settlements, run.Settlement)
			run.Tag++
		}
		s.stream.Settle(c.settlements...)
	}
	s.forget(int64(run.Count))
	return nil
}

func (c *extClient) credit(f ext.Frame) error {
	var count ext.Number
	s := c.streamFor(f.ID)
	if err := f.Decode(&count); err != nil || s == nil {
		return err
	}
	if uint64(count) > uint64(int64(s.source.Prefetch)-s.credit.Load()) {
		return fmt.Errorf("%w: a stream got credit for more than it was sent", ext.ErrProtocol)
	}
	if count == 0 {
		s.stream.Attend()
		return nil
	}
	s.credit.Add(int64(count))
	s.Ready()
	return nil
}

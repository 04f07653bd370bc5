package broker

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/ferrymq/ferry/internal/record"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// A Source says what Consume receives. Its first fields are those of driver.Source.
type Source struct {
	Queue         string
	Kind          driver.Kind
	Pattern, From string
	Prefetch      int
	// NoAck settles each message as Next returns it. Replies implies it.
	NoAck bool
	// Volatile keeps a Temporary queue in memory, where a restart loses it.
	Volatile bool
	// Unattended keeps suspects from the stream until Attend.
	Unattended bool
}

// A Delivery is a message that a stream holds until it is settled.
type Delivery struct {
	Record      record.Record
	Native      any
	Tag         uint64 // from 1 in each stream, with no gaps
	Attempt     int
	Redelivered bool
	Remaining   int // from Get: the messages still ready
}

// A Stream is one consumer on one queue, or the holder of what Get took.
type Stream struct {
	session  *Session
	q        *queue
	source   Source
	listener driver.StreamListener
	inbox    driver.Inbox[Delivery]
	acks     lazyAcks

	consuming bool
	ended     atomic.Bool // Next reads it without the lock
	lastTag   uint64
	held      []heldEntry // by tag; a settled one has no Record
	unsettled int
	bytes     int
	alone     bool // what it holds is a suspect
}

type heldEntry struct {
	tag uint64
	Entry
}

// ReplyQueuePrefix begins the name of each Replies queue.
const ReplyQueuePrefix = "ferry.replies."

// defaultPrefetch is for a Source that states none.
const defaultPrefetch = 1024

// Consume creates src's queue and binding as its Kind asks, and starts
// delivering. The listener may be called before Consume returns.
func (s *Session) Consume(src Source, l driver.StreamListener) (*Stream, error) {
	if err := s.lock(); err != nil {
		return nil, err
	}
	defer s.b.unlock()
	q, err := s.sourceQueue(src)
	if err != nil {
		return nil, err
	}
	if q.failure != nil {
		return nil, q.failure
	}
	if src.Pattern != "" && src.Kind != driver.Existing {
		spec := bindingSpec{Binding: messaging.Binding{Queue: q.spec.Name}, Pattern: src.Pattern, From: src.From}
		if limit := s.b.opts.MaxQueues; s.b.router.subscriptions >= limit && q.bindings[spec.key()] == nil {
			return nil, fmt.Errorf("%w: the broker has its limit of %d subscriptions; remove some, or raise the limit", messaging.ErrInvalid, limit)
		}
		if err := s.b.bind(spec); err != nil {
			return nil, err
		}
	}
	if src.Prefetch <= 0 {
		src.Prefetch = defaultPrefetch
	}
	src.NoAck = src.NoAck || src.Kind == driver.Replies
	st := s.openStream(q, src)
	st.listener, st.inbox.Listener, st.consuming = l, l, true
	q.consumers = append(q.consumers, st)
	q.renew()
	q.wake()
	return st, nil
}

func (s *Session) sourceQueue(src Source) (*queue, error) {
	if src.Kind == driver.Replies {
		q, err := s.createQueue(messaging.Queue{Name: ReplyQueuePrefix + rand.Text(), Exclusive: true, AutoDelete: true})
		if err == nil {
			q.forReplies = true
		}
		return q, err
	}
	if src.Kind == driver.Existing || s.b.queues[src.Queue] != nil {
		return s.queue(src.Queue)
	}
	if err := checkUnreserved("queue", src.Queue); err != nil {
		return nil, err
	}
	if src.Kind == driver.Temporary {
		return s.createQueue(messaging.Queue{Name: src.Queue, Transient: src.Volatile, Expires: driver.TemporaryQueueLife})
	}
	return s.createQueue(messaging.Queue{Name: src.Queue})
}

func (s *Session) openStream(q *queue, src Source) *Stream {
	st := &Stream{session: s, q: q, source: src}
	s.streams[st], q.streams[st] = struct{}{}, struct{}{}
	return st
}

// Queue is the queue's name.
func (st *Stream) Queue() string { return st.q.spec.Name }

// Next returns the next message that has arrived, if there is one. It does not
// block, and calls to it must not overlap. A stream that has ended has none.
func (st *Stream) Next() (Delivery, bool) {
	if st.ended.Load() {
		return Delivery{}, false
	}
	d, ok := st.take()
	if ok && st.source.NoAck {
		st.Ack(d.Tag)
	}
	return d, ok
}

// suspect reports whether e must be delivered alone. Someone else's queue has
// no dead letters to convict it to.
func (st *Stream) suspect(e *Entry) bool {
	return e.Losses >= driver.SuspectAfter && st.source.Kind != driver.Existing
}

func (st *Stream) accepts(e *Entry) bool {
	if st.suspect(e) {
		return st.unsettled == 0 && !st.source.Unattended
	}
	limit := st.q.b.opts.PrefetchBytes
	return st.unsettled == 0 || st.unsettled < st.source.Prefetch && !st.alone && st.bytes < limit && st.session.bytes < 4*limit
}

// Attend says that the consumer is free to handle a message.
func (st *Stream) Attend() {
	st.q.b.mu.Lock()
	defer st.q.b.unlock()
	st.source.Unattended = false
	st.q.wake()
}

func (st *Stream) hold(e Entry) Delivery {
	if len(st.held) == cap(st.held) && st.unsettled <= len(st.held)/2 {
		st.held = slices.DeleteFunc(st.held, func(h heldEntry) bool { return h.Record == "" })
	}
	st.lastTag++
	st.held = append(st.held, heldEntry{st.lastTag, e})
	st.unsettled++
	st.charge(len(e.Record))
	st.alone = st.suspect(&e)
	st.q.b.stats.Delivered++
	return Delivery{Record: e.Record, Native: e.native(), Tag: st.lastTag, Attempt: int(e.Attempt), Redelivered: e.Redelivered}
}

func (st *Stream) charge(bytes int) {
	st.bytes += bytes
	st.session.bytes += bytes
}

// release returns the unsettled entry with a tag, which it no longer holds.
func (st *Stream) release(tag uint64) (e Entry, ok bool) {
	// Recent tags have no gaps between them.
	i := len(st.held) - 1 - int(min(st.lastTag-tag, uint64(len(st.held))))
	if i < 0 || st.held[i].tag != tag {
		if i, ok = slices.BinarySearchFunc(st.held, tag, func(h heldEntry, tag uint64) int { return cmp.Compare(h.tag, tag) }); !ok {
			return e, false
		}
	}
	if e, st.held[i].Entry = st.held[i].Entry, e; e.Record == "" {
		return e, false
	}
	st.unsettled--
	st.charge(-len(e.Record))
	return e, true
}

// Settle carries out settlements. It ignores a tag that the stream does not
// hold, and an unknown Outcome.
func (st *Stream) Settle(settlements ...driver.Settlement) {
	st.q.b.mu.Lock()
	defer st.q.b.unlock()
	st.collectAcks()
	for _, s := range settlements {
		if s.Outcome <= driver.Dead {
			st.settle(s)
		}
	}
}

func (st *Stream) settle(s driver.Settlement) {
	q := st.q
	e, ok := st.release(s.Tag)
	switch {
	case !ok:
	case s.Outcome == driver.Ack:
		q.b.stats.Acked++
		q.ready.remove(&e, gone)
	case s.Outcome == driver.Retry:
		q.retry(e, s.Delay)
	case st.source.Kind == driver.Existing:
		q.die(e, s.Reason)
		q.discard(e, true)
	default:
		q.bury(e, s.Reason)
	}
	if st.consuming && q.length() > 0 {
		q.wake()
	}
}

// Cancel stops intake. What was delivered is still there for Next and Settle.
func (st *Stream) Cancel() {
	st.q.b.mu.Lock()
	defer st.q.b.unlock()
	st.cancel()
}

func (st *Stream) cancel() {
	if q := st.q; st.consuming {
		st.consuming = false
		i := slices.Index(q.consumers, st)
		q.consumers = slices.Delete(q.consumers, i, i+1)
		q.renew()
		q.wake()
	}
}

// Close hands back every unsettled message, in order, using up no attempt.
func (st *Stream) Close() { st.close(false) }

// Drop is Close for a consumer that was lost, perhaps to one of its messages.
func (st *Stream) Drop() { st.close(true) }

func (st *Stream) close(lost bool) {
	st.q.b.mu.Lock()
	defer st.q.b.unlock()
	st.end(lost)
}

func (st *Stream) end(lost bool) {
	if st.ended.Load() {
		return
	}
	st.cancel()
	st.collectAcks()
	q, back := st.q, make([]Entry, 0, st.unsettled)
	for _, h := range st.held {
		if h.Record == "" {
			continue
		}
		h.Redelivered = true
		if lost && st.alone {
			h.Strikes++
		} else if lost {
			h.Losses = min(h.Losses+1, driver.SuspectAfter)
		}
		back = append(back, h.Entry)
	}
	st.detach()
	if q.handBack(back); q.spec.AutoDelete && st.listener != nil && len(q.consumers) == 0 {
		q.delete()
	}
}

// detach ends the stream and forgets what it held.
func (st *Stream) detach() {
	st.ended.Store(true)
	st.held, st.unsettled = nil, 0
	st.charge(-st.bytes)
	delete(st.session.streams, st)
	delete(st.q.streams, st)
}

package compat

import (
	"container/list"
	"context"
	"fmt"
	"strings"
	"sync"

	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// receiveWindow bounds the messages that wait for a handler. The server sends
// all that it has, so past this the stream stops reading its socket.
const receiveWindow = 16 << 20

// deliveryPrefix begins the name of every event that delivers a message.
const deliveryPrefix = "CONSUME-"

type phase uint8

const (
	registering phase = iota // live messages may come, ahead of the backlog
	subscribing              // the backlog is coming; Next has nothing yet
	flowing
	cancelled // what comes stays unacknowledged, for the next consumer
)

// A stream is one subscription, on a socket of its own.
//
// The server times each message from when it sent it, and then sends it again.
// A copy of one that the stream holds, or has settled, reaches no handler.
type stream struct {
	link     *link
	seat     seat
	src      driver.Source
	listener driver.StreamListener
	ownEvent string
	joiner   sio.Joiner    // the reader's own
	room     chan struct{} // rings a reader that waits for it
	full     chan struct{} // rung by that reader

	mu       sync.Mutex
	phase    phase
	waiting  list.List // of *held
	weight   int       // of those
	running  map[uint64]*held
	byID     map[string]*held // waiting or running
	lastTag  uint64
	declined bool // a message came after Cancel
	warned   bool // of falling behind
}

// A held is a message that has arrived and is not settled.
type held struct {
	in          *driver.Inbound // nil once it is running
	id          string          // empty for a broadcast
	attempt     int             // the server's latest
	weight      int
	redelivered bool
	early       *list.Element // set while it waits, if it came ahead of the backlog
}

func newStream(l *link, src driver.Source, listener driver.StreamListener) *stream {
	return &stream{
		link: l, src: src, listener: listener, ownEvent: deliveryPrefix + sio.Key(nobody, src.Pattern),
		joiner: sio.Joiner{MaxBytes: maxMessageSize},
		room:   make(chan struct{}, 1), full: make(chan struct{}, 1),
		running: map[uint64]*held{}, byID: map[string]*held{},
	}
}

func (st *stream) Queue() string { return st.src.Queue }

func (st *stream) enter(p phase) {
	st.mu.Lock()
	st.phase = p
	st.mu.Unlock()
	ring(st.room)
}

// subscribe returns once the server has the subscription. A backlog that fills
// the window shows as much, and the answer is then behind the rest of it.
func (st *stream) subscribe(ctx context.Context, request []byte) error {
	st.enter(subscribing)
	r, err := st.seat.submit(0, false, request)
	if err != nil {
		return err
	}
	select {
	case <-r.done:
		if r.err != nil {
			return r.err
		}
	case <-st.full:
	case <-ctx.Done():
		return ctx.Err()
	}
	st.enter(flowing)
	st.listener.Ready()
	return nil
}

func (st *stream) handle(s *socket, name string, arg []byte, attachments [][]byte) {
	switch name {
	case "ACK_OK": // no copy can follow it
		st.link.ledger.forget(st.copyID(textOf(arg, "msgId")))
		return
	case "CONSUME_CHUNK":
		var err error
		if name, arg, err = st.joiner.Add(arg); err == nil && arg != nil {
			err = sio.Check(arg, maxReadDepth)
		}
		if err != nil {
			st.warn("skipped a message, which the server will make a dead letter: %w", err)
			return
		}
	}
	if arg == nil || !strings.HasPrefix(name, deliveryPrefix) {
		return
	}
	e := parseEnvelope(arg)
	if name != st.ownEvent && name != deliveryPrefix+sio.Key(sio.AnyProducer, e.event) {
		return // a broadcast comes under several names, and one is enough
	}
	if !matches(st.src.Pattern, e.event) || st.src.From != "" && st.src.From != e.from {
		acknowledge(s, e.id)
		return
	}
	if h := st.admit(s, &e); h != nil {
		e.decode(attachments, h.in)
		h.weight = weigh(&h.in.Message) + len(e.from)
		st.hold(h)
		st.awaitRoom(s)
	}
}

func (st *stream) copyID(id string) copyID { return copyID{st.src.Queue, id} }

func (st *stream) warn(format string, args ...any) {
	st.link.listener.Warn(fmt.Errorf("queue %q: %w", st.src.Queue, fmt.Errorf(format, args...)))
}

func acknowledge(s *socket, id string) {
	if id != "" {
		frame := append(sio.AppendEventStart(make([]byte, 0, 64), sio.NoAck, 0, "ACK"), `{"msgId":`...)
		s.post(append(sio.AppendString(frame, id), "}]"...))
	}
}

// admit returns the place for a message that a handler should get, or nil.
func (st *stream) admit(s *socket, e *envelope) *held {
	st.mu.Lock()
	defer st.mu.Unlock()
	if h := st.byID[e.id]; h != nil {
		if h.early != nil && e.attempt <= h.attempt { // this is its place in the backlog
			st.waiting.MoveToBack(h.early)
		}
		if e.attempt > h.attempt && h.in != nil && !st.warned {
			st.warned = true
			st.warn("the server's ack timeout ran out while a message waited for a handler, which uses up an attempt; raise AckTimeout or Concurrency")
		}
		h.attempt = e.attempt
		return nil
	}
	fate := st.link.ledger.fateOf(st.copyID(e.id))
	switch {
	case fate == acked:
		acknowledge(s, e.id)
	case fate == dropped:
		if st.isLast(e.attempt) {
			st.link.ledger.forget(st.copyID(e.id))
		}
	case st.phase == cancelled:
		st.declined = true
	case st.phase == registering && st.weight >= receiveWindow: // it comes again with the backlog
	default:
		h := &held{in: new(driver.Inbound), id: e.id, attempt: e.attempt}
		if h.redelivered = fate == unsettled; h.redelivered {
			st.link.ledger.forget(st.copyID(e.id))
		}
		return h
	}
	return nil
}

func (st *stream) isLast(attempt int) bool { return attempt >= st.src.Subscription.Retry.MaxAttempts }

func (st *stream) hold(h *held) {
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.phase == cancelled {
		st.declined = true
		return
	}
	if place := st.waiting.PushBack(h); st.phase != flowing {
		h.early = place
	}
	if h.id != "" {
		st.byID[h.id] = h
	}
	if st.weight += h.weight; st.waiting.Len() == 1 {
		st.listener.Ready()
	}
}

// awaitRoom holds up the reader while the window is full.
func (st *stream) awaitRoom(s *socket) {
	for st.isFull() && s.life.Err() == nil {
		s.paused.Store(true)
		ring(st.full)
		select {
		case <-st.room:
		case <-s.life.Done():
		}
		s.paused.Store(false)
	}
}

func (st *stream) isFull() bool {
	st.mu.Lock()
	defer st.mu.Unlock()
	return st.weight >= receiveWindow && (st.phase == subscribing || st.phase == flowing)
}

func (st *stream) Next(in *driver.Inbound) bool {
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.phase < flowing || st.waiting.Len() == 0 || len(st.running) >= st.src.Prefetch {
		return false
	}
	h, _ := st.waiting.Remove(st.waiting.Front()).(*held)
	if st.weight >= receiveWindow {
		ring(st.room)
	}
	st.weight -= h.weight
	st.lastTag++
	st.running[st.lastTag] = h
	*in, h.in, h.early = *h.in, nil, nil
	in.Tag, in.Attempt, in.Redelivered = st.lastTag, h.attempt, h.redelivered
	return true
}

// Settle can only acknowledge. The rest is the server's doing, when no ACK comes.
func (st *stream) Settle(s driver.Settlement) {
	st.mu.Lock()
	defer st.mu.Unlock()
	h := st.running[s.Tag]
	if h == nil {
		return
	}
	if len(st.running) == st.src.Prefetch {
		st.listener.Ready()
	}
	delete(st.running, s.Tag)
	delete(st.byID, h.id)
	switch {
	case h.id == "":
		if s.Outcome != driver.Ack {
			st.warn("a broadcast failed in its handler, and the server keeps no copy to retry or to make a dead letter")
		}
	case s.Outcome == driver.Ack:
		st.link.ledger.record(st.copyID(h.id), acked)
		acknowledge(st.seat.socket, h.id)
	case s.Outcome == driver.Dead && !st.isLast(h.attempt):
		st.link.ledger.record(st.copyID(h.id), dropped)
	}
}

func (st *stream) Cancel(context.Context) error {
	st.enter(cancelled)
	return nil
}

func (st *stream) Close(ctx context.Context) error {
	st.enter(cancelled)
	err := st.seat.vacate(ctx)
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.src.Subscription.Group != "" && err == nil && (st.declined || len(st.byID) > 0) {
		st.warn("this member leaves messages that the others cannot get; the next to join the group will")
	}
	for _, h := range st.running {
		if h.id != "" {
			st.link.ledger.record(st.copyID(h.id), unsettled)
		}
	}
	clear(st.running)
	clear(st.byID)
	st.waiting.Init()
	return err
}

package server

import (
	"container/list"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/transport/driver"
)

// prefetch is the most messages that one subscription may have unacknowledged.
const prefetch = 1024

// maxLate bounds, for a client and for a feed, the timed-out deliveries for
// which a late ACK still counts.
const maxLate = 16 * prefetch

// An intake is a member while it is online.
type intake struct {
	client *client
	member *member
	feed   *feed
	queued atomic.Bool // it is in the outbox

	// Guarded by the client's deliveries.
	stream *broker.Stream // nil while it takes nothing from a queue
	terms  terms
	flying list.List   // of *flight, oldest first, so that retries keep their order
	timer  *time.Timer // due no later than the oldest
	late   map[*flight]struct{}
}

// Ready implements driver.StreamListener.
func (in *intake) Ready() {
	if !in.queued.Swap(true) {
		in.client.put(outItem{intake: in}, 0)
	}
}

// Ended implements driver.StreamListener. tyo-mq has no event for this, but its
// clients subscribe again when they reconnect.
func (in *intake) Ended(err error) {
	in.client.end(fmt.Errorf("a subscription's queue failed: %v", err)) //nolint:errorlint // it must not pass for a refusal
}

func (in *intake) oldest() *flight { return in.flying.Front().Value.(*flight) }

// A flight is a delivery that awaits its ACK.
type flight struct {
	intake  *intake
	id      string
	tag     uint64
	attempt int
	expires int64
	due     time.Time
	place   *list.Element // nil once it has timed out
	forget  *time.Timer   // ends the time in which a late ACK counts
}

// A receipt is a delivery that needs no ACK. Its copy is kept until the client
// answers the ping that follows it, which shows that it arrived.
type receipt struct {
	intake *intake
	tag    uint64
	ping   uint64
}

// deliveries tracks what a client has been sent from queues.
type deliveries struct {
	client *client

	mu           sync.Mutex
	streams      map[*intake]struct{}
	flights      map[string][]*flight // by msgId, which only a publisher's resend repeats
	pending      int                  // flights that are not late
	late         int
	receipts     []receipt
	pings, pongs uint64
	draining     bool
	progress     chan struct{} // signalled while draining
}

// open starts or updates delivery from the intake's queue, if it has one. The
// caller holds the registry's lock.
func (d *deliveries) open(in *intake, t terms) (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if in.terms = t; in.stream != nil || !in.feed.stored || d.draining {
		return nil
	}
	source := broker.Source{Queue: in.feed.queue, Kind: driver.Durable, Prefetch: prefetch}
	if in.stream, err = d.client.session.Consume(source, in); err != nil {
		return err
	}
	if d.streams == nil {
		d.streams, d.flights = make(map[*intake]struct{}), make(map[string][]*flight)
	}
	d.streams[in] = struct{}{}
	return nil
}

// close hands back what the intake holds, using up no attempt.
func (d *deliveries) close(in *intake, lost bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if in.stream == nil {
		return
	}
	for in.flying.Len() > 0 {
		d.land(in.oldest())
	}
	for f := range in.late {
		d.land(f)
	}
	if in.timer != nil {
		in.timer.Stop()
	}
	if lost {
		in.stream.Drop()
	} else {
		in.stream.Close()
	}
	in.stream = nil
	delete(d.streams, in)
}

// pull adds the intake's waiting messages to b, until it is full.
func (d *deliveries) pull(in *intake, b *batch) (n int, needsReceipt bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	in.queued.Store(false)
	for in.stream != nil && !d.draining {
		if b.full() {
			in.Ready()
			break
		}
		next, ok := in.stream.Next()
		if !ok {
			break
		}
		if next.Attempt > 1 && in.feed.acked.take(msgID(in.feed.idPrefix, next.Record), next.Attempt-1) {
			in.stream.Settle(driver.Settlement{Tag: next.Tag})
			continue
		}
		var t tracking
		if in.terms.ack {
			t = d.launch(in, next)
		} else {
			d.receipts, needsReceipt = append(d.receipts, receipt{in, next.Tag, d.pings + 1}), true
		}
		b.addMessage(in.feed.eventName, &message{Record: next.Record}, t, false, d.client.server.limits.MaxJSONDepth)
		n++
	}
	return n, needsReceipt
}

func (d *deliveries) launch(in *intake, next broker.Delivery) tracking {
	f := &flight{intake: in, id: msgID(in.feed.idPrefix, next.Record), tag: next.Tag, attempt: next.Attempt, expires: next.Record.Expires()}
	if i := slices.IndexFunc(d.flights[f.id], func(earlier *flight) bool { return earlier.place == nil }); i >= 0 {
		d.land(d.flights[f.id][i])
	}
	if in.timer == nil {
		in.timer = time.AfterFunc(in.terms.timeout, func() { d.timeOutOverdue(in) })
	} else if in.flying.Len() == 0 {
		in.timer.Reset(in.terms.timeout)
	}
	f.due, f.place = time.Now().Add(in.terms.timeout), in.flying.PushBack(f)
	d.flights[f.id] = append(d.flights[f.id], f)
	d.pending++
	return tracking{f.id, f.attempt}
}

// land forgets a flight.
func (d *deliveries) land(f *flight) {
	if d.flights[f.id] = slices.DeleteFunc(d.flights[f.id], func(other *flight) bool { return other == f }); len(d.flights[f.id]) == 0 {
		delete(d.flights, f.id)
	}
	if f.place != nil {
		d.stopClock(f)
		return
	}
	f.forget.Stop()
	delete(f.intake.late, f)
	d.late--
}

func (d *deliveries) stopClock(f *flight) {
	f.intake.flying.Remove(f.place)
	f.place = nil
	d.pending--
	d.signal()
}

func (d *deliveries) timeOutOverdue(in *intake) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for in.flying.Len() > 0 {
		if left := time.Until(in.oldest().due); left > 0 {
			in.timer.Reset(left)
			return
		}
		d.timeOut(in.oldest())
	}
}

// timeOut ends an attempt. A message whose retry would come too late for its
// TTL becomes a dead letter, so that its failure is not hidden.
func (d *deliveries) timeOut(f *flight) {
	in := f.intake
	d.client.admitted().realm.ackTimeouts.Add(1)
	s := driver.Settlement{Tag: f.tag, Outcome: driver.Retry, Delay: in.terms.retryDelay(f.attempt)}
	if f.attempt >= in.terms.maxAttempts {
		s.Outcome, s.Reason = driver.Dead, fmt.Sprintf("ack timeout after %d attempt(s)", f.attempt)
	} else if f.expires != 0 && f.expires <= time.Now().Add(s.Delay).UnixNano() {
		s.Outcome, s.Reason = driver.Dead, fmt.Sprintf("ack timeout after %d attempt(s), and its ttl ends before the next", f.attempt)
	}
	if in.stream.Settle(s); s.Outcome == driver.Dead || d.late >= maxLate {
		d.land(f)
		return
	}
	if d.stopClock(f); in.late == nil {
		in.late = make(map[*flight]struct{})
	}
	in.late[f] = struct{}{}
	d.late++
	f.forget = time.AfterFunc(s.Delay+in.terms.timeout, func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		if _, late := in.late[f]; late {
			d.land(f)
		}
	})
}

// acknowledge settles the delivery with a msgId. The caller holds client.input.
func (d *deliveries) acknowledge(id string) error {
	switch {
	case id == "":
		return refuse(http.StatusBadRequest, "ACK needs a msgId")
	case d.settle(id):
		return nil
	case d.client.access.realm.registry.isHeld(id):
		return refuse(http.StatusForbidden, "The message was delivered to another socket")
	}
	return refuse(http.StatusNotFound, "Pending ACK not found")
}

func (d *deliveries) settle(id string) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.flights[id]) == 0 {
		return false
	}
	f := d.flights[id][0]
	if f.place == nil {
		f.intake.feed.acked.add(id, f.attempt)
	} else {
		f.intake.stream.Settle(driver.Settlement{Tag: f.tag})
	}
	d.land(f)
	return true
}

func (d *deliveries) holds(in *intake, id string) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.ContainsFunc(d.flights[id], func(f *flight) bool { return f.intake == in })
}

func (d *deliveries) countPing() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.pings++
}

func (d *deliveries) countPong() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.pongs = min(d.pongs+1, d.pings)
	var acks []driver.Settlement
	for len(d.receipts) > 0 && d.receipts[0].ping <= d.pongs {
		r := d.receipts[0]
		d.receipts, acks = d.receipts[1:], append(acks, driver.Settlement{Tag: r.tag})
		if len(d.receipts) == 0 || d.receipts[0].intake != r.intake || d.receipts[0].ping > d.pongs {
			if r.intake.stream != nil {
				r.intake.stream.Settle(acks...)
			}
			acks = acks[:0]
		}
	}
	if len(d.receipts) == 0 {
		d.receipts = nil
	}
	d.signal()
}

func (d *deliveries) signal() {
	select {
	case d.progress <- struct{}{}:
	default:
	}
}

// drain stops delivery from queues, and waits until the client has acknowledged
// what it holds and answered one more ping, or is aborted. By that answer the
// server has handled all that the client sent before it heard of the drain.
func (d *deliveries) drain() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.draining, d.progress = true, make(chan struct{}, 1)
	for in := range d.streams {
		in.stream.Cancel()
	}
	lastPing := d.pings + 1
	d.client.put(outItem{ping: true}, 0)
	for (d.pending > 0 || len(d.receipts) > 0 || d.pongs < lastPing) && d.client.life.Err() == nil {
		d.mu.Unlock()
		select {
		case <-d.progress:
		case <-d.client.life.Done():
		}
		d.mu.Lock()
	}
}

// lateAcks are the attempts that were acknowledged after they timed out. Their
// retries are settled without being sent.
type lateAcks struct {
	mu       sync.Mutex
	attempts map[string]int // by msgId
}

func (l *lateAcks) add(id string, attempt int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.attempts == nil || len(l.attempts) >= maxLate {
		l.attempts = make(map[string]int)
	}
	l.attempts[id] = attempt
}

func (l *lateAcks) take(id string, attempt int) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	found := l.attempts[id] == attempt
	if found {
		delete(l.attempts, id)
	}
	return found
}

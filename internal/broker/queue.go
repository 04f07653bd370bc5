package broker

import (
	"container/heap"
	"fmt"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// sweepLimit is how many messages a timer moves or discards before it lets
// others have the lock.
const sweepLimit = 4096

type queue struct {
	b          *Broker
	id         uint64
	spec       messaging.Queue
	limits     limits
	kept       bool     // it outlasts a restart
	stored     bool     // its messages are in the Store: it is kept, or has spilled
	owner      *Session // of an exclusive queue
	forReplies bool
	bindings   map[string]*binding

	ready    *lane
	returned entryHeap // taken from ready and handed back
	retries  map[time.Duration]*lane
	dead     *lane
	bytes    int // of all those, and of what streams hold, unless stored
	diverted int // bytes of retries and dead letters that the Store has yet to write

	consumers []*Stream
	turn      int // the consumer that is next in the round
	streams   map[*Stream]struct{}

	expiry  alarm
	round   uint64 // in which the router last reached it
	woken   bool
	deleted bool
	failure error // from reading the Store
}

func (b *Broker) addQueue(id uint64, spec messaging.Queue, l limits) *queue {
	q := &queue{
		b: b, id: id, spec: spec, limits: l,
		bindings: map[string]*binding{},
		streams:  map[*Stream]struct{}{},
	}
	q.kept = b.opts.Store != nil && q.durable()
	q.stored, q.expiry.ring = q.kept, q.delete
	q.openLanes()
	b.queues[spec.Name] = q
	q.renew()
	return q
}

func (q *queue) openLanes() {
	q.ready, q.dead = q.newLane(ReadyLane), q.newLane(DeadLane)
	q.ready.alarm.ring = q.wake
}

func (q *queue) deleteLanes() {
	q.ready.delete()
	q.dead.delete()
	for _, l := range q.retries {
		l.delete()
	}
}

func (q *queue) durable() bool { return !q.spec.Transient && !q.spec.Exclusive }

func (q *queue) length() int { return q.ready.len + len(q.returned) }

func (q *queue) status() QueueStatus {
	s := QueueStatus{Name: q.spec.Name, Durable: q.durable(), Ready: q.length(), DeadLetters: q.dead.len, Consumers: len(q.consumers)}
	for st := range q.streams {
		s.Unsettled += st.unsettled
	}
	for _, l := range q.retries {
		s.Waiting += l.len
	}
	return s
}

func (q *queue) charge(bytes int) {
	q.bytes += bytes
	q.b.unstored += bytes
}

// renew restarts the countdown of a queue that expires when it is unused.
func (q *queue) renew() {
	var at int64
	if q.limits.expires > 0 && len(q.consumers) == 0 && !q.deleted {
		at = after(q.limits.expires)
	}
	q.b.clock.set(&q.expiry, at)
}

// admit adds a published message, unless the queue is full.
func (q *queue) admit(e Entry) error {
	if err := q.checkLength(); err != nil {
		return err
	}
	if err := q.makeRoom(); err != nil {
		return err
	}
	q.enqueue(e)
	return nil
}

// checkLength refuses one more message at MaxLength, once consumers have taken
// what they can.
func (q *queue) checkLength() error {
	if limit := q.limits.maxLength; limit >= 0 && !q.limits.dropHead && q.length() >= limit {
		if q.deliver(); q.length() >= limit {
			return fmt.Errorf("%w: queue %q is full at its MaxLength of %d", messaging.ErrUnconfirmed, q.spec.Name, limit)
		}
	}
	return nil
}

// enqueue puts a message at the back.
func (q *queue) enqueue(e Entry) {
	e.At, e.Mark = e.Record.Expires(), Mark{}
	if ttl := q.limits.messageTTL; ttl >= 0 {
		// A TTL of 0 leaves just the time to reach a consumer that is free.
		if at := after(max(ttl, time.Millisecond)); e.At == 0 || at < e.At {
			e.At = at
		}
	}
	q.ready.push(e)
	if q.ready.len == 1 || q.overflows() { // behind a backlog, it is the consumers that wake the queue
		q.wake()
	}
}

// wake has the queue dispatched before the lock is released.
func (q *queue) wake() {
	if !q.woken {
		q.woken = true
		q.b.woken = append(q.b.woken, q)
	}
}

func (q *queue) front() *Entry {
	if len(q.returned) > 0 {
		return &q.returned[0]
	}
	return q.ready.front()
}

// take returns the entry that front has just shown.
func (q *queue) take() Entry {
	if len(q.returned) == 0 {
		return q.ready.take()
	}
	return heap.Pop(&q.returned).(Entry)
}

func expired(e *Entry) bool { return e.At != 0 && e.At <= now() }

// dispatch discards what has expired at the front, gives the consumers what
// they have room for, and sets the alarm for the next expiry.
func (q *queue) dispatch() {
	if q.deleted {
		return
	}
	q.deliver()
	for swept := 0; swept < sweepLimit && q.dropFront(); swept++ {
		q.deliver()
	}
	var at int64
	if e := q.front(); e != nil && q.overflows() {
		at = now()
	} else if e != nil {
		at = e.At
	}
	q.b.clock.set(&q.ready.alarm, at)
	if len(q.consumers) == 0 {
		q.ready.rest()
	}
}

func (q *queue) overflows() bool {
	return q.limits.dropHead && q.limits.maxLength >= 0 && q.length() > q.limits.maxLength
}

// dropFront discards the front message if it has expired or overflows.
func (q *queue) dropFront() bool {
	e := q.front()
	if e == nil {
		return false
	}
	if expired(e) {
		q.b.stats.Expired++
	} else if !q.overflows() {
		return false
	}
	q.discard(q.take(), false)
	return true
}

// deliver hands messages to the consumers in turn, up to one that has expired.
// It holds off while they fail messages faster than the Store can write them.
func (q *queue) deliver() {
	if q.diverted > maxUnsavedBytes {
		return
	}
	for refusals := 0; refusals < len(q.consumers); {
		e := q.front()
		if e == nil || expired(e) {
			return
		}
		if q.turn >= len(q.consumers) {
			q.turn = 0
		}
		st := q.consumers[q.turn]
		if q.turn++; st.accepts(e) {
			st.inbox.Put(st.hold(q.take()))
			refusals = 0
		} else {
			refusals++
		}
	}
}

// handBack takes back what a stream held.
func (q *queue) handBack(entries []Entry) {
	for _, e := range entries {
		if e.Strikes >= driver.ConvictAfter {
			q.bury(e, driver.PoisonReason)
			continue
		}
		q.ready.saveMark(&e)
		heap.Push(&q.returned, e)
	}
	q.wake()
}

// retry makes a message wait. Those with one delay come due in order, so each
// delay needs only a lane and an alarm.
func (q *queue) retry(e Entry, delay time.Duration) {
	q.b.stats.Retried++
	q.ready.remove(&e, moved)
	e.At, e.Mark = after(max(delay, 0)), Mark{}
	l := q.retryLane(delay)
	if l.push(e); l.len == 1 {
		q.b.clock.set(&l.alarm, e.At)
	}
}

func (q *queue) retryLane(delay time.Duration) *lane {
	l := q.retries[delay]
	if l == nil {
		l = q.newLane(RetryLane)
		l.Delay, l.alarm.ring = delay, func() { q.releaseRetries(l) }
		if q.retries == nil {
			q.retries = map[time.Duration]*lane{}
		}
		q.retries[delay] = l
	}
	return l
}

// releaseRetries moves the retries that are due to the back of the queue.
func (q *queue) releaseRetries(l *lane) {
	const pause = time.Millisecond
	t := now()
	for swept := 0; l.len > 0; swept++ {
		e := l.front()
		switch {
		case e == nil:
			return
		case e.At > t:
			q.b.clock.set(&l.alarm, e.At)
			l.rest()
			return
		case q.stored && q.b.journal.unsavedBytes > maxUnsavedBytes, swept == sweepLimit:
			q.b.clock.set(&l.alarm, after(pause))
			return
		}
		due := l.take()
		l.remove(&due, moved)
		due.Attempt++
		q.enqueue(due)
	}
	l.delete()
	delete(q.retries, l.Delay)
}

// fail stops a queue whose messages cannot be read.
func (q *queue) fail(cause error) {
	q.failure = fmt.Errorf("queue %q cannot be read: %w; restart the broker, or delete the queue", q.spec.Name, cause)
	for _, st := range q.consumers {
		st.listener.Ended(q.failure)
	}
}

func (q *queue) delete() {
	if q.deleted {
		return
	}
	q.deleted = true
	b := q.b
	delete(b.queues, q.spec.Name)
	b.clock.set(&q.expiry, 0)
	if q.owner != nil {
		delete(q.owner.exclusive, q)
	}
	for _, st := range q.consumers {
		st.consuming = false
		st.listener.Ended(fmt.Errorf("%w: it was deleted", noQueue(q.spec.Name)))
	}
	for st := range q.streams {
		st.detach()
	}
	for _, bound := range q.bindings {
		b.unbind(bound)
	}
	q.deleteLanes()
	q.consumers, q.returned, q.retries = nil, nil, nil
	q.charge(-q.bytes)
	if q.kept {
		b.forget(queueKey + q.spec.Name)
	}
}

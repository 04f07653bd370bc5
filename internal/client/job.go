package client

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime/debug"
	"sync/atomic"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

var (
	errSettled     = fmt.Errorf("%w: the message is already settled, has timed out or has gone back to its queue", messaging.ErrClosed)
	errAckTimeout  = fmt.Errorf("ack timeout: %w", context.DeadlineExceeded)
	errRedelivered = errors.New("delivered before, and NoAck handles a message at most once")
)

// A panicError is a handler's panic.
type panicError struct {
	value any
	stack []byte
}

func (e *panicError) Error() string { return fmt.Sprintf("panic: %v", e.value) }

// A job is one attempt at one message. It is the Delivery's Responder.
type job struct {
	driver.Inbound
	feed *feed
	// What settling needs, out of the handler's reach.
	tag     uint64
	attempt int
	id, key string
	request *request // nil unless the message has a ReplyTo
	extra   *jobExtra

	settled atomic.Bool
	// Guarded by the dispatcher's mu.
	duties uint8 // of two: running the handler, and settling
	behind *job
}

// jobExtra is what only some jobs need.
type jobExtra struct {
	cancel   context.CancelFunc
	timesOut time.Time
	timer    *time.Timer
	pristine *job // the next attempt on an Existing queue
}

func (j *job) init(f *feed) {
	j.feed, j.tag, j.attempt, j.id, j.key = f, j.Tag, j.Attempt, j.ID, j.Key
	j.request = newRequest(f.dispatcher.sub.conn, &j.Inbound)
	j.Responder = j
}

// claim reports whether the caller is the one to settle j.
func (j *job) claim() bool { return j.settled.CompareAndSwap(false, true) }

func (j *job) run() {
	d := j.feed.dispatcher
	if j.skip() {
		return
	}
	ctx := j.begin()
	d.delivered.Add(1)

	status, returned := messaging.Requeue, false
	var err error
	defer func() {
		if !returned {
			value := recover()
			if value == nil {
				value = "the handler called runtime.Goexit"
			}
			err = &panicError{value: value, stack: debug.Stack()}
			d.panics.Add(1)
		}
		j.handled(status, err)
	}()
	status, err = d.handler(ctx, &j.Delivery)
	returned = true
}

// skip settles a message that must not reach the handler.
func (j *job) skip() bool {
	d := j.feed.dispatcher
	switch {
	case !j.Expires.IsZero() && !time.Now().Before(j.Expires):
		d.expired.Add(1)
		d.conclude(j, 2, driver.Settlement{Tag: j.tag, Outcome: driver.Ack})
	case d.cfg.NoAck && j.Redelivered:
		j.carryOut(2, messaging.Drop, errRedelivered)
	default:
		return false
	}
	return true
}

// begin does what comes before the handler, and returns its context.
func (j *job) begin() context.Context {
	d := j.feed.dispatcher
	if d.cfg.NoAck {
		j.feed.stream.Settle(driver.Settlement{Tag: j.tag, Outcome: driver.Ack})
	}
	hasCaller := j.request.isCall() && !j.request.deadline.IsZero()
	if !d.cfg.Existing && d.cfg.AckTimeout == 0 && !hasCaller {
		return d.ctx
	}
	j.extra = new(jobExtra)
	if d.cfg.Existing && !j.request.isCall() && !d.cfg.NoAck {
		next := &job{Inbound: j.Inbound}
		next.Body, next.Headers = bytes.Clone(j.Body), maps.Clone(j.Headers)
		next.Attempt, next.Redelivered = j.attempt+1, false
		next.init(j.feed)
		j.extra.pristine = next
	}
	var deadline time.Time
	if d.cfg.AckTimeout > 0 {
		deadline = time.Now().Add(d.cfg.AckTimeout)
		j.extra.timesOut = deadline
		j.extra.timer = time.AfterFunc(d.cfg.AckTimeout, func() { _ = j.Settle(messaging.Requeue, errAckTimeout) })
	}
	if hasCaller && (deadline.IsZero() || j.request.deadline.Before(deadline)) {
		deadline = j.request.deadline
	}
	ctx := d.ctx
	if !deadline.IsZero() {
		ctx, j.extra.cancel = context.WithDeadline(ctx, deadline)
	}
	return ctx
}

func (j *job) stopTimers() {
	if j.extra == nil {
		return
	}
	if j.extra.timer != nil {
		j.extra.timer.Stop()
	}
	if j.extra.cancel != nil {
		j.extra.cancel()
	}
}

// handled acts on what the handler returned.
func (j *job) handled(status messaging.ConsumerStatus, err error) {
	d := j.feed.dispatcher
	if err == nil && status == messaging.Pending {
		d.park(j)
		return
	}
	if err == nil {
		err = checkSettlement(status)
	}
	if j.claim() {
		j.settle(2, status, err)
		return
	}
	if err != nil && !j.overdue() {
		d.sub.report(messaging.EventHandlerFailed, j.id, err)
	}
	d.release(j, 1)
}

func (j *job) overdue() bool {
	return j.extra != nil && !j.extra.timesOut.IsZero() && !time.Now().Before(j.extra.timesOut)
}

// Settle implements messaging.Responder.
func (j *job) Settle(status messaging.ConsumerStatus, cause error) error {
	err := checkSettlement(status)
	if err == nil && (!j.claim() || !j.settle(1, status, cause)) {
		err = errSettled
	}
	return failure("settle", j.id, err)
}

// Reply implements messaging.Responder.
func (j *job) Reply(ctx context.Context, m messaging.Message) error { return j.request.reply(ctx, m) }

// settle ends the attempt, and some of j's duties, for whoever claimed it. It
// reports whether the attempt ended as they asked.
func (j *job) settle(duties uint8, status messaging.ConsumerStatus, cause error) (asAsked bool) {
	d := j.feed.dispatcher
	overdue := j.overdue()
	if overdue {
		status, cause = messaging.Requeue, errAckTimeout
		d.timedOut.Add(1)
	}
	if cause != nil && isClosed(d.stopped) && errors.Is(cause, messaging.ErrClosed) {
		d.release(j, duties)
		return true // the shutdown is to blame, and hands it back
	}
	if cause != nil && d.ctx.Err() == nil {
		d.sub.report(messaging.EventHandlerFailed, j.id, cause)
	}
	if j.feed.stale() {
		d.release(j, duties)
		return false
	}
	if j.request.isCall() {
		j.request.conclude(d.ctx, status, cause)
		status, cause = messaging.Ack, nil // the caller has the outcome, and decides whether to call again
	}
	if d.cfg.NoAck {
		d.acked.Add(1)
		d.release(j, duties)
	} else {
		j.carryOut(duties, status, cause)
	}
	return !overdue
}

// carryOut tells the broker last, so that whoever sees the outcome there finds
// it in the stats and events too.
func (j *job) carryOut(duties uint8, status messaging.ConsumerStatus, cause error) {
	d := j.feed.dispatcher
	s := decide(&d.cfg.Retry, j.tag, j.attempt, status, cause)
	switch s.Outcome {
	case driver.Ack:
		d.acked.Add(1)
	case driver.Retry:
		d.retried.Add(1)
	case driver.Dead:
		d.deadLettered.Add(1)
		d.sub.conn.events.report(deadLetterEvent(d.sub.Queue(), j.id, s, cause))
	}
	if s.Outcome == driver.Retry && d.cfg.Existing {
		d.retryHere(j.extra.pristine, s.Delay)
		d.release(j, duties)
	} else {
		d.conclude(j, duties, s)
	}
}

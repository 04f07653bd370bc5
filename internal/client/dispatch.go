package client

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// A dispatcher runs a subscription's handler. Its workers take messages
// straight from the stream, and set aside those whose key is busy.
type dispatcher struct {
	sub     *subscription
	cfg     *messaging.SubscriptionConfig
	handler messaging.Handler
	ctx     context.Context // the handlers'
	cancel  context.CancelFunc
	workers sync.WaitGroup
	wake    bell
	stopped chan struct{} // closed at intakeStopped
	idle    chan struct{} // closed once nothing is in flight after that

	delivered, acked, retried, deadLettered, expired, timedOut, panics atomic.Int64

	mu       sync.Mutex
	intake   intake
	feed     *feed
	spare    *job                // allocated for a Next that had nothing
	runnable jobQueue            // they hold their keys, and need only a worker
	keys     map[string]jobQueue // each busy key, with the jobs that wait for it
	inFlight int
}

type intake uint8

const (
	intakeOpen      intake = iota
	intakeRemaining        // run what has arrived, then stop
	intakeStopped
)

// A feed is one stream. Its messages are stale once it is detached.
type feed struct {
	dispatcher *dispatcher
	link       *link
	stream     driver.Stream
	detached   atomic.Bool

	// Guarded by dispatcher.mu.
	pending map[*job]struct{}
	waiting map[*job]*time.Timer // an Existing queue's retries
}

func (f *feed) stale() bool { return f.detached.Load() || f.link.lost() }

// A jobQueue is a FIFO linked through its jobs.
type jobQueue struct{ head, tail *job }

func (q *jobQueue) push(j *job) {
	if q.head == nil {
		q.head = j
	} else {
		q.tail.behind = j
	}
	q.tail = j
}

func (q *jobQueue) pop() *job {
	j := q.head
	if j != nil {
		q.head, j.behind = j.behind, nil
	}
	if q.head == nil {
		q.tail = nil
	}
	return j
}

func (d *dispatcher) init(s *subscription) {
	d.sub, d.cfg = s, &s.source.Subscription
	d.wake, d.stopped, d.idle = make(bell, 1), make(chan struct{}), make(chan struct{})
	d.keys = map[string]jobQueue{}
}

func (d *dispatcher) start(h messaging.Handler) {
	d.handler = h
	d.ctx, d.cancel = context.WithCancel(context.WithValue(context.Background(), handlerKey{}, d.sub))
	for range d.cfg.Concurrency {
		d.workers.Go(d.work)
	}
}

func (d *dispatcher) attach(l *link, stream driver.Stream) *feed {
	f := &feed{dispatcher: d, link: l, stream: stream, pending: map[*job]struct{}{}, waiting: map[*job]*time.Timer{}}
	d.mu.Lock()
	d.feed = f
	d.mu.Unlock()
	d.wake.ring()
	return f
}

// detach forgets what f delivered, which the broker will deliver again. A
// running handler keeps its key until it returns.
func (d *dispatcher) detach(f *feed) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if f == nil || f.detached.Swap(true) {
		return
	}
	d.feed = nil
	for key := range d.keys {
		d.keys[key] = jobQueue{}
	}
	for j := d.runnable.pop(); j != nil; j = d.runnable.pop() {
		delete(d.keys, j.key)
	}
	for _, timer := range f.waiting {
		timer.Stop()
	}
	for j := range f.pending {
		if j.claim() {
			d.releaseLocked(j, 1)
		}
	}
	d.wake.ring()
}

func (d *dispatcher) work() {
	exited := true
	defer func() {
		if exited { // a handler called runtime.Goexit
			d.workers.Go(d.work)
		}
	}()
	for j := d.awaitJob(); j != nil; j = d.awaitJob() {
		j.run()
	}
	exited = false
}

// awaitJob returns the next job to run, or nil once intake has stopped.
func (d *dispatcher) awaitJob() *job {
	for {
		if j := d.takeJob(); j != nil {
			if d.cfg.Concurrency > 1 {
				d.wake.ring() // another worker looks for the job behind this one
			}
			return j
		}
		select {
		case <-d.wake:
		case <-d.stopped:
			return nil
		}
	}
}

func (d *dispatcher) takeJob() *job {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.intake == intakeStopped {
		return nil
	}
	var j *job
	if f := d.feed; f != nil && !f.link.lost() {
		if j = d.runnable.pop(); j == nil {
			j = d.receive(f)
		}
	}
	if j != nil {
		j.duties = 2
		d.inFlight++
	} else if d.intake == intakeRemaining && len(d.keys) == 0 {
		d.setIntakeLocked(intakeStopped)
	}
	return j
}

// receive reads the stream until it has a job whose key is free.
func (d *dispatcher) receive(f *feed) *job {
	for {
		if d.spare == nil {
			d.spare = new(job)
		}
		j := d.spare
		if !f.stream.Next(&j.Inbound) {
			return nil
		}
		d.spare = nil
		j.init(f)
		if d.takeKey(j) {
			return j
		}
	}
}

// takeKey gives j its key, or puts it in line for it.
func (d *dispatcher) takeKey(j *job) bool {
	if j.key == "" {
		return true
	}
	line, busy := d.keys[j.key]
	if busy {
		line.push(j)
	}
	d.keys[j.key] = line
	return !busy
}

// release ends some of a job's duties. After the last, its key is free.
func (d *dispatcher) release(j *job, duties uint8) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.releaseLocked(j, duties)
}

// conclude settles j at the broker and releases it, in one step as Stats sees it.
func (d *dispatcher) conclude(j *job, duties uint8, s driver.Settlement) {
	d.mu.Lock()
	defer d.mu.Unlock()
	j.feed.stream.Settle(s)
	d.releaseLocked(j, duties)
}

func (d *dispatcher) releaseLocked(j *job, duties uint8) {
	if j.duties -= duties; j.duties > 0 {
		return
	}
	j.stopTimers()
	delete(j.feed.pending, j)
	if j.key != "" {
		line := d.keys[j.key]
		if next := line.pop(); next != nil {
			d.keys[j.key] = line
			d.runnable.push(next)
			d.wake.ring()
		} else {
			delete(d.keys, j.key)
		}
	}
	d.inFlight--
	switch {
	case d.intake == intakeRemaining:
		d.wake.ring()
	case d.intake == intakeStopped && d.inFlight == 0:
		close(d.idle)
	}
}

// park frees the worker of a job whose handler returned Pending.
func (d *dispatcher) park(j *job) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if j.feed.detached.Load() && j.claim() {
		d.releaseLocked(j, 2)
		return
	}
	j.feed.pending[j] = struct{}{}
	d.releaseLocked(j, 1)
}

// retryHere runs next after delay. Its message stays unsettled meanwhile.
func (d *dispatcher) retryHere(next *job, delay time.Duration) {
	d.mu.Lock()
	defer d.mu.Unlock()
	f := next.feed
	if f.detached.Load() {
		return
	}
	f.waiting[next] = time.AfterFunc(delay, func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(f.waiting, next)
		if !f.detached.Load() && d.takeKey(next) {
			d.runnable.push(next)
			d.wake.ring()
		}
	})
}

func (d *dispatcher) setIntake(to intake) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.setIntakeLocked(to)
	d.wake.ring()
}

func (d *dispatcher) setIntakeLocked(to intake) {
	if to <= d.intake {
		return
	}
	if d.intake = to; to == intakeStopped {
		close(d.stopped)
		if d.inFlight == 0 {
			close(d.idle)
		}
	}
}

// finish waits for the messages in flight, which came through h if that is not
// nil. When ctx ends first it cancels their handlers, whose results no longer
// count: a shutdown uses up no attempt.
func (d *dispatcher) finish(ctx context.Context, h *hold) error {
	defer d.cancel()
	d.mu.Lock()
	f := d.feed
	d.mu.Unlock()
	var watching sync.WaitGroup
	finished := make(chan struct{})
	if h != nil {
		watching.Go(func() {
			if h.awaitLoss(finished) != nil {
				d.detach(f) // nobody can settle its Pending messages now
			}
		})
		_ = f.stream.Cancel(ctx) // closing the stream stops intake too
	}
	// With NoAck, a message that is handed back would never be handled.
	d.setIntake(intakeRemaining)
	_ = await(ctx, d.stopped) // only the messages in flight make the drain incomplete
	d.setIntake(intakeStopped)
	err := await(ctx, d.idle)
	unfinished := d.Stats().InFlight
	d.detach(f)
	close(finished)
	watching.Wait()
	if err != nil {
		return fmt.Errorf("%w; unfinished messages (%d) go back to queue %q", err, unfinished, d.sub.Queue())
	}
	d.workers.Wait()
	return nil
}

func (d *dispatcher) Stats() messaging.Stats {
	d.mu.Lock()
	inFlight := d.inFlight
	d.mu.Unlock()
	return messaging.Stats{
		InFlight:     inFlight,
		Acked:        int(d.acked.Load()),
		Retried:      int(d.retried.Load()),
		DeadLettered: int(d.deadLettered.Load()),
		Expired:      int(d.expired.Load()),
		TimedOut:     int(d.timedOut.Load()),
		Panics:       int(d.panics.Load()),
		Delivered:    int(d.delivered.Load()),
	}
}

package faulttest

import (
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

// A message's ID is its number, which decides its fate.
func retriedOnce(n int) bool { return n%7 == 3 }
func dropped(n int) bool     { return n%23 == 7 }

// entry is the history of one message.
type entry struct {
	confirmed bool
	refusal   error     // Publish said that it was not delivered
	runs      [2]int    // of the handler, by attempt
	failedAt  time.Time // when its first attempt first failed
	acked     bool
}

// tally counts what the load has done.
type tally struct {
	confirmed, failed int    // publishes
	handled           [2]int // by route
	duplicates        int    // handler runs beyond one an attempt
	answered          int    // calls
}

// pauses holds the longest waits while the load ran.
type pauses struct {
	confirm, handle gap
	lateRetry       time.Duration
}

// gap measures the longest time between ticks.
type gap struct {
	last    time.Time
	longest time.Duration
}

func (g *gap) tick() {
	now := time.Now()
	if !g.last.IsZero() {
		g.longest = max(g.longest, now.Sub(g.last))
		g.last = now
	}
}

// ledger records what publishers were told and what handlers saw.
type ledger struct {
	retryDelay time.Duration

	mu      sync.Mutex
	entries []entry
	tally   tally
	pauses  pauses
	wrongs  []error
}

// issue numbers count new messages, and returns the first.
func (l *ledger) issue(count int) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.entries = append(l.entries, make([]entry, count)...)
	return len(l.entries) - count
}

func (l *ledger) published(n int, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case err == nil:
		l.entries[n].confirmed = true
		l.tally.confirmed++
		l.pauses.confirm.tick()
		return
	case !errors.Is(err, messaging.ErrUnconfirmed):
		l.entries[n].refusal = err
	}
	l.tally.failed++
}

// handle records a delivery and says how to settle it.
func (l *ledger) handle(r route, d *messaging.Delivery) messaging.ConsumerStatus {
	l.mu.Lock()
	defer l.mu.Unlock()
	n, err := strconv.Atoi(d.ID)
	if err != nil || n >= len(l.entries) || string(d.Body) != body(n) {
		l.wrongs = append(l.wrongs, fmt.Errorf("message %q with body %q was never published", d.ID, d.Body))
		return messaging.Ack
	}
	if d.Attempt != 1 && (d.Attempt != 2 || !retriedOnce(n)) {
		l.wrongs = append(l.wrongs, fmt.Errorf("message %d is at attempt %d, but a fault uses up no attempt", n, d.Attempt))
		return messaging.Ack
	}
	e := &l.entries[n]
	l.tally.handled[r]++
	l.pauses.handle.tick()
	e.runs[d.Attempt-1]++
	switch {
	case e.runs[d.Attempt-1] > 1:
		l.tally.duplicates++
	case d.Attempt == 1:
		e.failedAt = time.Now()
	default:
		l.pauses.lateRetry = max(l.pauses.lateRetry, time.Since(e.failedAt)-l.retryDelay)
	}
	switch {
	case dropped(n):
		return messaging.Drop
	case retriedOnce(n) && d.Attempt == 1:
		return messaging.Requeue
	}
	e.acked = true
	return messaging.Ack
}

func (l *ledger) answered() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.tally.answered++
}

func (l *ledger) counts() tally {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.tally
}

// watchPauses starts or stops measuring the gaps.
func (l *ledger) watchPauses(on bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var now time.Time
	if on {
		now = time.Now()
	}
	l.pauses.confirm.last, l.pauses.handle.last = now, now
}

// outstanding names the confirmed messages that are neither acknowledged nor
// among the dead letters, which are keyed by ID.
func (l *ledger) outstanding(dead map[string]messaging.DeadLetter) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	var missing []string
	for n, e := range l.entries {
		if _, isDead := dead[strconv.Itoa(n)]; e.confirmed && !e.acked && !isDead {
			missing = append(missing, fmt.Sprintf("%d (runs by attempt %v)", n, e.runs))
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("%d confirmed messages are neither handled nor dead letters, such as %v",
			len(missing), missing[:min(len(missing), 10)])
	}
	return nil
}

// audit returns the promises that the history breaks.
func (l *ledger) audit() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	wrongs := l.wrongs
	for n, e := range l.entries {
		if e.refusal != nil && e.runs != [2]int{} {
			wrongs = append(wrongs, fmt.Errorf("message %d was delivered, though Publish refused it: %w", n, e.refusal))
		}
	}
	return errors.Join(wrongs[:min(len(wrongs), 10)]...)
}

// figures describes the load since the last call.
func (l *ledger) figures() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	t, p := l.tally, l.pauses
	l.tally, l.pauses = tally{}, pauses{}
	return fmt.Sprintf("%d confirmed, %d failed, %d duplicates; longest pause %.1f s in confirms, %.1f s in handling; latest retry %.1f s late",
		t.confirmed, t.failed, t.duplicates, p.confirm.longest.Seconds(), p.handle.longest.Seconds(), p.lateRetry.Seconds())
}

func body(n int) string { return fmt.Sprintf("%0200d", n) }

// closeBooks stops expecting the messages so far, all of them accounted for,
// to be among the dead letters.
func (l *ledger) closeBooks() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for n := range l.entries {
		l.entries[n].confirmed = false
	}
}

package amqp

import (
	"context"
	"time"
)

// A signal wakes one goroutine. Raising it never blocks.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// A limit bounds how many goroutines do something at once.
type limit chan struct{}

func (m limit) enter(ctx context.Context, l *link) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case m <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-l.Done():
		return l.downError()
	}
}

func (m limit) leave() { <-m }

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func stoppedTimer() *time.Timer {
	t := time.NewTimer(time.Hour)
	t.Stop()
	return t
}

// wait returns nil once c is closed, or else why it stopped waiting.
func (l *link) wait(ctx context.Context, c <-chan struct{}) error {
	if isClosed(c) {
		return nil
	}
	select {
	case <-c:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-l.Done():
		return l.downError()
	}
}

func (l *link) sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-l.Done():
		return l.downError()
	}
}

// await runs do on one of the link's goroutines, since the library's calls
// cannot be interrupted, and classifies its error. If do succeeds after the
// caller has left, its result goes to undo, which may be nil.
func await[T any](ctx context.Context, l *link, do func() (T, error), undo func(T)) (T, error) {
	type result struct {
		value T
		err   error
	}
	var zero T
	if err := ctx.Err(); err != nil {
		return zero, err
	}
	results, left := make(chan result), make(chan struct{})
	defer close(left)
	l.spawn(func() {
		value, err := do()
		select {
		case results <- result{value, l.classify(err)}:
		case <-left:
			if err == nil && undo != nil {
				undo(value)
			}
		}
	})
	select {
	case r := <-results:
		return r.value, r.err
	case <-ctx.Done():
		return zero, ctx.Err()
	case <-l.Done():
		return zero, l.downError()
	}
}

// run is await for work that has no result.
func (l *link) run(ctx context.Context, do func() error) error {
	_, err := await(ctx, l, func() (struct{}, error) { return struct{}{}, do() }, nil)
	return err
}

package client

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"
)

// cleanupGrace is how long a Close that has run out of time may still spend on
// flushing acknowledgements and handing messages back.
const cleanupGrace = 250 * time.Millisecond

// A shutdown runs an object's drain once, however often and from however many
// goroutines it is closed.
type shutdown struct {
	patience context.Context // ends with the context of any Close; bounds waits for the application
	giveUp   context.CancelCauseFunc
	cleanup  context.Context // ends cleanupGrace later; bounds calls to the driver
	finish   context.CancelFunc

	started atomic.Bool
	done    chan struct{}
	err     error
}

// newShutdown returns a shutdown whose cleanup ends no later than limit.
func newShutdown(limit context.Context) *shutdown {
	s := &shutdown{done: make(chan struct{})}
	s.cleanup, s.finish = context.WithCancel(limit)
	s.patience, s.giveUp = context.WithCancelCause(s.cleanup)
	return s
}

func (s *shutdown) begun() bool { return s.started.Load() }

// run starts drain unless it has started, and waits for it. A caller that
// drain itself waits for, such as a handler, is detached: it does not wait.
func (s *shutdown) run(ctx context.Context, detached bool, drain func(patience, cleanup context.Context) error) error {
	if isClosed(s.done) {
		return nil
	}
	if !s.started.Swap(true) {
		go func() {
			defer close(s.done)
			defer s.finish()
			if detached {
				defer time.AfterFunc(defaultTimeout, func() { s.abort(context.DeadlineExceeded) }).Stop()
			}
			s.err = drain(s.patience, s.cleanup)
		}()
	}
	if detached {
		return nil
	}
	select {
	case <-s.done:
		return s.err
	case <-ctx.Done():
	}
	cause := ended(ctx)
	s.abort(cause)
	if s.err != nil {
		return because(cause, s.err)
	}
	return nil
}

// abort cuts the drain short and waits for its cleanup.
func (s *shutdown) abort(cause error) {
	s.giveUp(cause)
	defer time.AfterFunc(cleanupGrace, s.finish).Stop()
	<-s.done
}

type closer interface {
	close(context.Context) error
}

// closeFor runs the application's own call to Close, with its default timeout.
func closeFor(ctx context.Context, op, subject string, closing func(context.Context) error) error {
	ctx, cancel := withDefaultTimeout(ctx, defaultTimeout)
	defer cancel()
	return failure(op, subject, closing(ctx))
}

// closeAll closes each at once, so that all stop their intake together.
func closeAll[T closer](ctx context.Context, all []T) error {
	errs := make([]error, len(all))
	var wg sync.WaitGroup
	for i, c := range all {
		wg.Go(func() { errs[i] = c.close(ctx) })
	}
	wg.Wait()
	return errors.Join(errs...)
}

// await waits for done, and fails if ctx ends while it is still open.
func await(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
	case <-ctx.Done():
	}
	if isClosed(done) {
		return nil
	}
	return ended(ctx)
}

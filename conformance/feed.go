package conformance

import (
	"slices"
	"sync"
	"time"
)

// A feed passes what callbacks see to the case that waits for it. Adding never
// blocks, so a case that has stopped reading holds up no handler.
type feed[T any] struct {
	grew chan struct{}

	mu    sync.Mutex
	items []T
	read  int
}

func newFeed[T any]() *feed[T] { return &feed[T]{grew: make(chan struct{}, 1)} }

func (f *feed[T]) add(item T) {
	f.mu.Lock()
	f.items = append(f.items, item)
	f.mu.Unlock()
	select {
	case f.grew <- struct{}{}:
	default:
	}
}

// all returns every item so far, read or not.
func (f *feed[T]) all() []T {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.items)
}

// poll returns the oldest unread item, if there is one.
func (f *feed[T]) poll() (item T, ok bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.read == len(f.items) {
		return item, false
	}
	f.read++
	return f.items[f.read-1], true
}

// next is poll that waits up to limit.
func (f *feed[T]) next(limit time.Duration) (item T, ok bool) {
	timer := time.NewTimer(limit)
	defer timer.Stop()
	for {
		if item, ok = f.poll(); ok {
			return item, true
		}
		select {
		case <-f.grew:
		case <-timer.C:
			return f.poll()
		}
	}
}

// take returns the next item of f, or fails the case.
func take[T any](s *scene, f *feed[T], what string) T {
	s.t.Helper()
	item, ok := f.next(s.patience)
	if !ok {
		s.fatalf("waited %v for %s", s.patience, what)
	}
	return item
}

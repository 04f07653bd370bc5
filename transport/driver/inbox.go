package driver

import "sync"

// An Inbox passes what a driver receives to its Stream.Next, in order and a
// batch to a lock. The stream's prefetch is what bounds it.
type Inbox[T any] struct {
	// Listener is told when the inbox has something. Set it before use.
	Listener StreamListener

	mu      sync.Mutex
	arrived []T

	taking []T // Take's own
	next   int
}

// Put adds items, from any goroutine.
func (b *Inbox[T]) Put(items ...T) {
	b.mu.Lock()
	wasEmpty := len(b.arrived) == 0
	b.arrived = append(b.arrived, items...)
	b.mu.Unlock()
	if wasEmpty {
		b.Listener.Ready()
	}
}

// Take removes the oldest item, if there is one. Calls must not overlap.
func (b *Inbox[T]) Take() (item T, ok bool) {
	if b.next == len(b.taking) {
		b.mu.Lock()
		b.taking, b.arrived, b.next = b.arrived, b.taking[:0], 0
		b.mu.Unlock()
		if len(b.taking) == 0 {
			return item, false
		}
	}
	item, b.taking[b.next] = b.taking[b.next], item
	b.next++
	return item, true
}

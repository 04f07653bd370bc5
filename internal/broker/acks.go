package broker

import (
	"sync"

	"github.com/ferrymq/ferry/transport/driver"
)

// lazyAcks are acknowledgements that wait to share the Broker's lock, which
// would otherwise pass between publisher and consumer for every message. They
// wait only while their consumer has other messages to get on with.
type lazyAcks struct {
	mu      sync.Mutex
	tags    []uint64
	starved bool // the last Next had nothing, so no other may follow
}

// Ack acknowledges one message. It takes effect no later than when Next runs
// out, the stream ends or somebody looks at the queue.
func (st *Stream) Ack(tag uint64) {
	a := &st.acks
	a.mu.Lock()
	a.tags = append(a.tags, tag)
	now := a.starved || st.q.limits.maxLength >= 0 // a publish must find the room
	a.mu.Unlock()
	if now {
		st.Settle()
	}
}

// take is Next's way to the inbox.
func (st *Stream) take() (Delivery, bool) {
	a := &st.acks
	a.mu.Lock()
	d, ok := st.inbox.Take()
	a.starved = !ok
	owed := len(a.tags) > 0
	a.mu.Unlock()
	if ok || !owed {
		return d, ok
	}
	st.Settle()
	return st.take()
}

// collectAcks carries out the lazy acknowledgements, under the Broker's lock.
func (st *Stream) collectAcks() {
	a := &st.acks
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, tag := range a.tags {
		st.settle(driver.Settlement{Tag: tag})
	}
	a.tags = a.tags[:0]
}

package compat

import "sync"

// A fate is what has become of a message that the server may send again.
type fate uint8

const (
	unseen    fate = iota
	unsettled      // a handler had it when its stream closed
	acked          // its ACK may have come too late, or not at all
	dropped        // the server has yet to run out of attempts
)

// ledgerSize is the fewest fates that a ledger remembers. Forgetting one costs
// a duplicate.
const ledgerSize = 1 << 16

// A ledger remembers the latest fates, across links.
type ledger struct {
	mu           sync.Mutex
	newer, older map[copyID]fate
}

// A copyID identifies one queue's copy of a message.
type copyID struct{ queue, id string }

func (l *ledger) fateOf(id copyID) fate {
	l.mu.Lock()
	defer l.mu.Unlock()
	if f, ok := l.newer[id]; ok {
		return f
	}
	return l.older[id]
}

func (l *ledger) record(id copyID, f fate) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.newer == nil || len(l.newer) == ledgerSize {
		l.newer, l.older = map[copyID]fate{}, l.newer
	}
	l.newer[id] = f
}

func (l *ledger) forget(id copyID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.newer, id)
	delete(l.older, id)
}

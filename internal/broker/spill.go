package broker

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/ferrymq/ferry/messaging"
)

// makeRoom prepares for one more message. A transient queue that has outgrown
// memory spills into the Store, so that its slow consumer costs publishers and
// other queues nothing, and comes back once it is empty.
func (q *queue) makeRoom() error {
	opts := &q.b.opts
	switch {
	case q.kept:
	case q.stored:
		if q.length() == 0 && q.status() == (QueueStatus{Name: q.spec.Name, Consumers: len(q.consumers)}) && q.b.unstored < opts.MaxMemoryBytes/2 {
			q.deleteLanes()
			q.stored, q.retries = false, nil
			q.openLanes()
		}
	case q.bytes < opts.MaxQueueBytes && q.b.unstored < opts.MaxMemoryBytes:
	case opts.Store != nil:
		q.spill()
	default:
		return fmt.Errorf("%w: queue %q is full: a queue in memory holds %d bytes, and all of them %d; consume it, or purge it and its dead letters",
			messaging.ErrUnconfirmed, q.spec.Name, opts.MaxQueueBytes, opts.MaxMemoryBytes)
	}
	return nil
}

func (q *queue) spill() {
	var taken []*Entry
	for i := range q.returned {
		taken = append(taken, &q.returned[i])
	}
	for st := range q.streams {
		for i := range st.held {
			if e := &st.held[i].Entry; e.Record != "" {
				taken = append(taken, e)
			}
		}
	}
	slices.SortFunc(taken, func(x, y *Entry) int { return cmp.Compare(x.Seq, y.Seq) })

	q.charge(-q.bytes)
	q.stored = true
	q.ready.spill(taken)
	q.dead.spill(nil)
	for _, l := range q.retries {
		l.spill(nil)
	}
}

// spill stores a lane's entries behind those taken from it, numbering all
// afresh, as a Store's lane has no gaps.
func (l *lane) spill(taken []*Entry) {
	rest := l.window.appendTo(nil)
	l.window, l.cursor, l.next = fifo{}, 0, 0
	for _, e := range taken {
		e.Seq = l.next
		l.push(*e)
	}
	l.shed()
	l.cursor, l.len = l.next, 0
	for _, e := range rest {
		l.push(e)
	}
}

package broker

import (
	"fmt"
	"slices"
)

const (
	entryOverhead = 64 // about the size of an Entry

	// How much of what is stored stays in memory too, ahead of the consumers.
	laneCacheBytes   = 8 << 20
	brokerCacheBytes = 32 << 20
)

func (e *Entry) size() int { return len(e.Record) + entryOverhead }

func (e *Entry) native() any {
	if e.Detail == nil {
		return nil
	}
	return e.Detail.native
}

// A lane is a FIFO of entries. Taking an entry leaves it in the Store until it
// is removed. A stored lane keeps only its front in memory.
type lane struct {
	LaneInfo
	q     *queue
	alarm alarm // for the front entry's At

	window      fifo // the entries not yet taken, up to cursor
	windowBytes int
	cursor      uint64
	next        uint64
	len         int // entries not yet taken

	// For a stored lane:
	unsaved []Entry    // its last entries, which the Store may lack
	change  LaneChange // for the next commit, but for Appended
	dirty   bool
	skip    Ranges          // entries past cursor that are removed
	marks   map[uint64]Mark // from Load, for entries not yet taken
}

func (q *queue) newLane(kind LaneKind) *lane {
	return &lane{q: q, LaneInfo: LaneInfo{ID: q.b.nextID(), Queue: q.id, Kind: kind}}
}

func (l *lane) push(e Entry) {
	e.Seq = l.next
	l.next++
	l.len++
	q := l.q
	if !q.stored {
		q.charge(e.size())
		l.window.push(e)
		l.cursor = l.next
		return
	}
	l.unsaved = append(l.unsaved, e)
	l.countUnsaved(e.size())
	q.b.touch(l, true)
	wanted := l.Kind == ReadyLane && len(q.consumers) > 0
	if wanted && l.cursor == e.Seq && l.windowBytes < laneCacheBytes && q.b.cached < brokerCacheBytes {
		l.cache(e)
	}
}

func (l *lane) countUnsaved(bytes int) {
	q := l.q
	q.b.journal.unsavedBytes += bytes
	if l.Kind != ReadyLane {
		if q.diverted > maxUnsavedBytes {
			q.wake()
		}
		q.diverted += bytes
	}
}

func (l *lane) cache(e Entry) {
	l.window.push(e)
	l.cursor = e.Seq + 1
	l.windowBytes += e.size()
	l.q.b.cached += e.size()
}

// front returns the oldest entry not yet taken. It is nil if there is none, or
// if the Store cannot be read, which fails the queue.
func (l *lane) front() *Entry {
	if l.window.len == 0 && l.len > 0 && l.q.failure == nil {
		page, err := l.read(l.cursor)
		if err == nil && len(page) == 0 {
			err = fmt.Errorf("the store lacks %d of its messages", l.len)
		}
		if err != nil {
			l.q.fail(err)
			return nil
		}
		for _, e := range page {
			e.Mark = l.marks[e.Seq]
			l.cache(e)
		}
	}
	return l.window.front()
}

// take returns the entry that front has just shown.
func (l *lane) take() Entry {
	e := l.window.pop()
	l.len--
	if l.q.stored {
		l.windowBytes -= e.size()
		l.q.b.cached -= e.size()
		delete(l.marks, e.Seq)
	}
	return e
}

// read returns a copy of some entries, from a number on. For a lane in memory
// it returns them all.
func (l *lane) read(from uint64) ([]Entry, error) {
	if !l.q.stored {
		return slices.DeleteFunc(l.window.appendTo(nil), func(e Entry) bool { return e.Seq < from }), nil
	}
	const unsavedPage = 256
	saved := l.next - uint64(len(l.unsaved))
	for from < l.next {
		var page []Entry
		if from < saved {
			var err error
			if page, err = l.q.b.opts.Store.Read(l.ID, from); err != nil {
				return nil, err
			}
		} else {
			rest := l.unsaved[from-saved:]
			page = append(page, rest[:min(len(rest), unsavedPage)]...)
		}
		if len(page) == 0 {
			from = saved
			continue
		}
		from = page[len(page)-1].Seq + 1
		live := page[:0]
		for _, e := range page {
			if !l.skip.Has(e.Seq) {
				live = append(live, e)
			}
		}
		if len(live) > 0 {
			return live, nil
		}
	}
	return nil, nil
}

// rest lets an idle lane keep its window only while busy ones have room.
func (l *lane) rest() {
	if l.q.b.cached > brokerCacheBytes/2 {
		l.shed()
	}
}

// shed frees the memory that a stored lane's window uses.
func (l *lane) shed() {
	if !l.q.stored {
		return
	}
	if e := l.window.front(); e != nil {
		l.cursor = e.Seq
	}
	l.q.b.cached -= l.windowBytes
	l.window, l.windowBytes = fifo{}, 0
}

// A fate says why an entry leaves its lane.
type fate bool

const (
	gone  fate = false
	moved fate = true // into another lane, in the same locked section
)

// remove deletes an entry that was taken.
func (l *lane) remove(e *Entry, why fate) {
	if !l.q.stored {
		l.q.charge(-e.size())
		return
	}
	set := &l.change.Removed
	if why == moved {
		set = &l.change.Moved
	}
	set.Add(Range{e.Seq, e.Seq + 1})
	l.q.b.touch(l, why == moved)
}

// saveMark records the Mark of an entry that was taken.
func (l *lane) saveMark(e *Entry) {
	if l.q.stored {
		if l.change.Marks == nil {
			l.change.Marks = map[uint64]Mark{}
		}
		l.change.Marks[e.Seq] = e.Mark
		l.q.b.touch(l, true)
	}
}

// purge removes every entry not yet taken.
func (l *lane) purge() {
	if !l.q.stored {
		for l.len > 0 {
			e := l.take()
			l.remove(&e, gone)
		}
		return
	}
	l.shed()
	l.change.Removed.Add(Range{l.cursor, l.next})
	l.q.b.touch(l, true)
	l.cursor, l.len, l.marks = l.next, 0, nil
}

// delete ends the lane.
func (l *lane) delete() {
	l.q.b.clock.set(&l.alarm, 0)
	l.shed()
	l.window, l.len = fifo{}, 0
	if l.q.stored && l.next > 0 {
		l.change.Deleted = true
		l.q.b.touch(l, true)
	}
}

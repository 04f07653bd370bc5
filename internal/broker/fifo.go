package broker

// A fifo is a queue of entries in blocks, so that it grows without copying and
// gives memory back as it drains.
type fifo struct {
	first, last *block
	spare       *block
	len         int
}

type block struct {
	entries []Entry
	taken   int
	next    *block
}

const maxBlock = 256

func (f *fifo) push(e Entry) {
	if f.last == nil || len(f.last.entries) == cap(f.last.entries) {
		fresh := f.spare
		if f.spare = nil; fresh == nil {
			fresh = &block{entries: make([]Entry, 0, min(max(f.len, 1), maxBlock))}
		}
		if f.last == nil {
			f.first = fresh
		} else {
			f.last.next = fresh
		}
		f.last = fresh
	}
	f.last.entries = append(f.last.entries, e)
	f.len++
}

// front returns the oldest entry, or nil.
func (f *fifo) front() *Entry {
	if f.len == 0 {
		return nil
	}
	return &f.first.entries[f.first.taken]
}

func (f *fifo) pop() Entry {
	b := f.first
	e := b.entries[b.taken]
	b.entries[b.taken] = Entry{}
	b.taken++
	f.len--
	if b.taken == len(b.entries) {
		if f.first = b.next; f.first == nil {
			f.last = nil
		}
		*b = block{entries: b.entries[:0]}
		f.spare = b
	}
	return e
}

func (f *fifo) appendTo(dst []Entry) []Entry {
	for b := f.first; b != nil; b = b.next {
		dst = append(dst, b.entries[b.taken:]...)
	}
	return dst
}

// An entryHeap gives up entries in their lane's order.
type entryHeap []Entry

func (h entryHeap) Len() int           { return len(h) }
func (h entryHeap) Less(i, j int) bool { return h[i].Seq < h[j].Seq }
func (h entryHeap) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *entryHeap) Push(e any)        { *h = append(*h, e.(Entry)) }

func (h *entryHeap) Pop() any {
	last := len(*h) - 1
	e := (*h)[last]
	(*h)[last], *h = Entry{}, (*h)[:last]
	return e
}

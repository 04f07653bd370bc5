package broker

import (
	"slices"
	"sort"
)

// A Range is the numbers from Start up to, but not including, End.
type Range struct{ Start, End uint64 }

// Ranges is a set of sequence numbers, as sorted ranges that do not touch.
type Ranges []Range

// Add puts r in the set.
func (s *Ranges) Add(r Range) {
	set := *s
	if r.Start >= r.End {
		return
	}
	if n := len(set); n > 0 && set[n-1].End == r.Start {
		set[n-1].End = r.End
		return
	}
	first := sort.Search(len(set), func(i int) bool { return set[i].End >= r.Start })
	end := first
	for ; end < len(set) && set[end].Start <= r.End; end++ {
		r = Range{min(r.Start, set[end].Start), max(r.End, set[end].End)}
	}
	*s = slices.Replace(set, first, end, r)
}

// Merge puts all of other in the set.
func (s *Ranges) Merge(other Ranges) {
	for _, r := range other {
		s.Add(r)
	}
}

// Covers reports whether all of r is in the set.
func (s Ranges) Covers(r Range) bool {
	i := sort.Search(len(s), func(i int) bool { return s[i].End > r.Start })
	return i < len(s) && s[i].Start <= r.Start && r.End <= s[i].End
}

// Has reports whether n is in the set.
func (s Ranges) Has(n uint64) bool { return s.Covers(Range{n, n + 1}) }

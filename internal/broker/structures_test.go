package broker

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// matches is the plain definition of a pattern.
func matches(pattern, levels []string, one string, manyAnywhere bool) bool {
	switch {
	case len(pattern) == 0:
		return len(levels) == 0
	case pattern[0] == "#" && (manyAnywhere || len(pattern) == 1):
		return matches(pattern[1:], levels, one, manyAnywhere) || len(levels) > 0 && matches(pattern, levels[1:], one, manyAnywhere)
	}
	return len(levels) > 0 && (pattern[0] == one || pattern[0] == levels[0]) && matches(pattern[1:], levels[1:], one, manyAnywhere)
}

func (s syntax) matches(pattern, name string) bool {
	if s == topicSyntax {
		return matches(strings.Split(pattern, "/"), strings.Split(name, "/"), "+", false)
	}
	words := func(s string) []string { return strings.Split(s, ".")[min(1, 1-min(len(s), 1)):] }
	return matches(words(pattern), words(name), "*", true)
}

func TestTrieAgreesWithAScan(t *testing.T) {
	type pair struct {
		pattern string
		value   int
	}
	for _, s := range []syntax{topicSyntax, amqpSyntax} {
		random := rand.New(rand.NewPCG(1, uint64(s)))
		name := func() string {
			levels := make([]string, 1+random.IntN(4))
			for i := range levels {
				levels[i] = []string{"a", "b", "", "+", "*", "#"}[random.IntN(6)]
			}
			return strings.Join(levels, s.separator())
		}
		trie, filed := Trie[pair]{syntax: s}, map[pair]bool{}
		for range 3000 {
			p := pair{name(), random.IntN(60)}
			if random.IntN(3) > 0 {
				if trie.Add(p.pattern, p) == filed[p] {
					t.Fatalf("Add(%v) is wrong about what was there", p)
				}
				filed[p] = true
				continue
			}
			if trie.Remove(p.pattern, p) != filed[p] {
				t.Fatalf("Remove(%v) is wrong about what was there", p)
			}
			delete(filed, p)
		}
		for range 100 {
			topic, got := name(), map[pair]int{}
			trie.Match(topic, func(p pair) { got[p]++ })
			for p := range filed {
				if want := s.matches(p.pattern, topic); got[p] > 1 || want != (got[p] == 1) {
					t.Fatalf("%q matched %q %d times; should match: %v", p.pattern, topic, got[p], want)
				}
			}
		}
		for p := range filed {
			trie.Remove(p.pattern, p)
		}
		if root := trie.root; trie.Len() != 0 || len(root.children) != 0 || root.one != nil || root.many != nil {
			t.Errorf("an emptied trie has %d pairs and the root %+v", trie.Len(), root)
		}
	}
}

func FuzzTrie(f *testing.F) {
	f.Add("a/+/#", "a/b")
	f.Add("#.a.*", "x.a.b")
	f.Fuzz(func(t *testing.T, pattern, name string) {
		if strings.Count(pattern, "#") > 3 || len(name) > 255 {
			return // the plain definition would take too long
		}
		for _, s := range []syntax{topicSyntax, amqpSyntax} {
			trie, got := Trie[int]{syntax: s}, false
			trie.Add(pattern, 0)
			if trie.Match(name, func(int) { got = true }); got != s.matches(pattern, name) {
				t.Fatalf("%q on %q gave %v", pattern, name, got)
			}
		}
	})
}

func TestMatchVisitsOnlyWhatCanMatch(t *testing.T) {
	var trie Trie[int]
	for i := range 100_000 {
		trie.Add(fmt.Sprintf("site/%d/+", i), i)
	}
	var got []int
	trie.Match("site/77/temp", func(i int) { got = append(got, i) })
	if visited := cap(trie.current) + cap(trie.next); !slices.Equal(got, []int{77}) || visited > 8 {
		t.Errorf("matched %v, with up to %d nodes at a level", got, visited)
	}
}

func TestManyHashesDoNotBlowUp(t *testing.T) {
	trie, count := Trie[int]{syntax: amqpSyntax}, 0
	trie.Add(strings.Repeat("#.a.", 60)+"#", 0)
	if trie.Match(strings.Repeat("a.", 127), func(int) { count++ }); count != 1 {
		t.Errorf("%d matches", count)
	}
}

func TestRangesAgreeWithASet(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 2))
	for range 100 {
		var set Ranges
		var plain [70]bool
		for range 20 {
			start := random.Uint64N(64)
			r := Range{start, start + random.Uint64N(5)}
			set.Add(r)
			for n := r.Start; n < r.End; n++ {
				plain[n] = true
			}
			for n := range uint64(66) {
				if set.Has(n) != plain[n] || set.Covers(Range{n, n + 4}) == slices.Contains(plain[n:n+4], false) {
					t.Fatalf("%v is wrong at %d", set, n)
				}
			}
		}
	}
}

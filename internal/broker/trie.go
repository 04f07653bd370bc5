package broker

import (
	"iter"
	"slices"
	"strings"
)

// A syntax is a way to spell patterns.
type syntax uint8

const (
	topicSyntax   syntax = iota // levels split by "/"; "+" is one, and a final "#" any number
	amqpSyntax                  // words split by "."; "*" is one, and "#" anywhere any number
	literalSyntax               // no levels and no wildcards
)

func (s syntax) separator() string { return [...]string{"/", ".", ""}[s] }

func (s syntax) levels(name string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for more := name != "" || s != amqpSyntax; more; {
			var level string
			if level, name, more = s.cut(name); !yield(level) {
				return
			}
		}
	}
}

func (s syntax) cut(name string) (level, rest string, more bool) {
	if s == literalSyntax {
		return name, "", false
	}
	return strings.Cut(name, s.separator())
}

// A step is one level of a pattern.
type step struct {
	wildcard byte // 0, '+' or '#'
	level    string
}

func (s syntax) steps(pattern string) []step {
	levels := slices.Collect(s.levels(pattern))
	steps := make([]step, len(levels))
	for i, level := range levels {
		switch {
		case s == topicSyntax && level == "+", s == amqpSyntax && level == "*":
			steps[i].wildcard = '+'
		case level == "#" && (s == amqpSyntax || s == topicSyntax && i == len(levels)-1):
			steps[i].wildcard = '#'
		default:
			steps[i].level = level
		}
	}
	return steps
}

// A Trie finds the patterns that match a topic without scanning the others. In
// a pattern "+" is one level and a final "#" is zero or more; anything else
// matches only itself. The zero value is ready. No two calls may overlap, not
// even to Match.
type Trie[T comparable] struct {
	syntax syntax
	root   node[T]
	len    int

	round         uint64
	current, next []*node[T] // Match's own
}

type node[T comparable] struct {
	parent    *node[T]
	step      step
	children  map[string]*node[T]
	one, many *node[T]
	values    []T
	index     map[T]int // into values, once they are many
	round     uint64    // in which Match last reached it
}

// Len counts the pairs of pattern and value.
func (t *Trie[T]) Len() int { return t.len }

// Add files v under pattern, and reports whether that is new.
func (t *Trie[T]) Add(pattern string, v T) bool {
	n := &t.root
	for _, s := range t.syntax.steps(pattern) {
		child := n.child(s)
		if child == nil {
			s.level = strings.Clone(s.level)
			child = &node[T]{parent: n, step: s}
			n.setChild(s, child)
		}
		n = child
	}
	if n.find(v) >= 0 {
		return false
	}
	const scanLimit = 16
	n.values = append(n.values, v)
	if n.index == nil && len(n.values) > scanLimit {
		n.index = map[T]int{}
	}
	for n.index != nil && len(n.index) < len(n.values) {
		n.index[n.values[len(n.index)]] = len(n.index)
	}
	t.len++
	return true
}

// Remove undoes Add, and reports whether the pair was there.
func (t *Trie[T]) Remove(pattern string, v T) bool {
	n := &t.root
	for _, s := range t.syntax.steps(pattern) {
		if n = n.child(s); n == nil {
			return false
		}
	}
	i, last := n.find(v), len(n.values)-1
	if i < 0 {
		return false
	}
	n.values[i] = n.values[last]
	if n.index != nil {
		n.index[n.values[i]] = i
		delete(n.index, v)
	}
	n.values = slices.Delete(n.values, last, last+1)
	for ; n.parent != nil && len(n.values) == 0 && len(n.children) == 0 && n.one == nil && n.many == nil; n = n.parent {
		n.parent.setChild(n.step, nil)
	}
	t.len--
	return true
}

// Match calls f once for each pair whose pattern matches topic. f must not use
// the Trie.
func (t *Trie[T]) Match(topic string, f func(T)) {
	t.round++
	t.next = t.next[:0]
	t.reach(&t.root)
	for level := range t.syntax.levels(topic) {
		t.round++
		t.current, t.next = t.next, t.current[:0]
		for _, n := range t.current {
			t.reach(n.children[level])
			t.reach(n.one)
			if n.step.wildcard == '#' {
				t.reach(n)
			}
		}
	}
	for _, n := range t.next {
		for _, v := range n.values {
			f(v)
		}
	}
}

// reach adds n to the nodes that match so far, with each "#" that follows it.
func (t *Trie[T]) reach(n *node[T]) {
	for ; n != nil && n.round != t.round; n = n.many {
		n.round = t.round
		t.next = append(t.next, n)
	}
}

func (n *node[T]) find(v T) int {
	if n.index == nil {
		return slices.Index(n.values, v)
	}
	if i, ok := n.index[v]; ok {
		return i
	}
	return -1
}

func (n *node[T]) child(s step) *node[T] {
	switch s.wildcard {
	case '+':
		return n.one
	case '#':
		return n.many
	}
	return n.children[s.level]
}

func (n *node[T]) setChild(s step, child *node[T]) {
	switch {
	case s.wildcard == '+':
		n.one = child
	case s.wildcard == '#':
		n.many = child
	case child == nil:
		delete(n.children, s.level)
	case n.children == nil:
		n.children = map[string]*node[T]{s.level: child}
	default:
		n.children[s.level] = child
	}
}

package server

import (
	"strings"
	"sync"
	"sync/atomic"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/internal/record"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// A router finds the tyo-mq subscriptions that a message matches, without
// scanning the others. Its lock guards the fields of feeds that routing reads.
type router struct {
	size atomic.Int64

	mu       sync.Mutex
	exact    map[address]map[*feed]struct{}
	patterns broker.Trie[*feed]
	turn     uint64
	matched  []*feed
	chosen   map[string]*feed // by group
}

// An address is a producer and an event, where empty is any.
type address struct{ from, event string }

func (x *router) bind(f *feed) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.size.Add(1)
	if f.pattern {
		x.patterns.Add(f.event, f)
		return
	}
	if x.exact == nil {
		x.exact = make(map[address]map[*feed]struct{})
	}
	addTo(x.exact, address{f.from, f.event}, f)
}

func (x *router) unbind(f *feed) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.size.Add(-1)
	if f.pattern {
		x.patterns.Remove(f.event, f)
	} else {
		removeFrom(x.exact, address{f.from, f.event}, f)
	}
}

func addTo[K, V comparable](sets map[K]map[V]struct{}, key K, v V) {
	if sets[key] == nil {
		sets[key] = make(map[V]struct{})
	}
	sets[key][v] = struct{}{}
}

func removeFrom[K, V comparable](sets map[K]map[V]struct{}, key K, v V) {
	if delete(sets[key], v); len(sets[key]) == 0 {
		delete(sets, key)
	}
}

// update changes what routing reads of a feed.
func (x *router) update(change func()) {
	x.mu.Lock()
	defer x.mu.Unlock()
	change()
}

// match's result lasts while the lock is held.
func (x *router) match(from, event string) []*feed {
	event = sio.Lower(event)
	clear(x.matched)
	x.matched = x.matched[:0]
	for _, a := range [...]address{{from, event}, {"", event}, {from, ""}, {"", ""}} {
		for f := range x.exact[a] {
			x.matched = append(x.matched, f)
		}
	}
	if x.patterns.Len() > 0 {
		x.patterns.Match(event, func(f *feed) { x.matched = append(x.matched, f) })
	}
	return x.matched
}

// unstored returns the matching feeds that have no queue.
func (x *router) unstored(from, event string) (feeds []*feed) {
	x.mu.Lock()
	defer x.mu.Unlock()
	for _, f := range x.match(from, event) {
		if !f.stored {
			feeds = append(feeds, f)
		}
	}
	return feeds
}

// A routing is one message being routed.
type routing struct {
	rec        record.Record
	enqueue    func(queue string) // nil if it may only be sent
	guaranteed bool
	shared     *message
	sent       bool
}

// route is the broker's Route hook. It sends rec to the sockets of feeds that
// have no queue, and names the queues of the others. With no enqueue it only
// sends.
func (x *router) route(rec record.Record, enqueue func(queue string)) (sent bool) {
	if x.size.Load() == 0 {
		return false
	}
	route, marks := rec.Route(), marksOf(rec)
	if route.Address == "" || strings.Contains(marks, markBroadcast) {
		return false
	}
	r := routing{rec: rec, enqueue: enqueue, guaranteed: strings.Contains(marks, markGuaranteed)}
	if strings.Contains(marks, markLiveOnly) {
		r.enqueue = nil
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	for _, f := range x.match(producerOf(route), route.Address) {
		if f.group == "" {
			r.deliver(f)
		} else {
			x.nominate(f, &r)
		}
	}
	for group, f := range x.chosen {
		x.turn++
		f.lastTurn = x.turn
		r.deliver(f)
		delete(x.chosen, group)
	}
	return r.sent
}

// nominate picks one feed for each group, whose members may subscribe under
// different keys: one with a member online, else one that keeps the message,
// and among equals the one that has waited longest.
func (x *router) nominate(f *feed, r *routing) {
	rank := func(f *feed) int {
		switch {
		case len(f.online) > 0:
			return 2
		case r.isKeptBy(f):
			return 1
		}
		return 0
	}
	if x.chosen == nil {
		x.chosen = make(map[string]*feed)
	}
	if rival := x.chosen[f.group]; rival == nil || rank(f) > rank(rival) || rank(f) == rank(rival) && f.lastTurn < rival.lastTurn {
		x.chosen[f.group] = f
	}
}

// isKeptBy reports whether the message goes to f's queue. Once a feed has one,
// all its messages pass through it, which keeps them in order.
func (r *routing) isKeptBy(f *feed) bool {
	return r.enqueue != nil && f.stored && (f.durable || r.guaranteed || len(f.online) > 0)
}

func (r *routing) deliver(f *feed) {
	if r.isKeptBy(f) {
		r.enqueue(f.queue)
		return
	}
	if len(f.online) == 0 {
		return
	}
	if r.shared == nil {
		r.shared = &message{Record: r.rec}
	}
	f.next = (f.next + 1) % len(f.online)
	f.online[f.next].client.put(outItem{message: r.shared, event: f.eventName}, len(r.rec))
	r.sent = true
}

package server

import (
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// The broker decides who holds a name, for both kinds of client. This file
// tells tyo-mq's clients of it: a consumer hears of the producers that it
// names, and they of it.

// A holder is a connection's hold on a name.
type holder struct {
	role       messaging.Role
	name       string
	id         string // ends the names of the presence events that it hears
	peer       *peer
	client     *client // nil for a client of the extension
	defaultTTL time.Duration
}

// hear sends h a presence event, if it is the kind of client that takes them.
func (h *holder) hear(event string, news object) {
	if h != nil && h.client != nil {
		h.client.emit(event+"-"+h.id, news)
	}
}

// A consumer is a name with subscriptions, online or not.
type consumer struct {
	name       string
	holder     *holder // nil while it is offline
	id, socket string  // those of its latest holder
	left       time.Time
	members    map[string][]*member           // by key
	follows    map[string]map[string]struct{} // the keys with which it names each producer
	watched    int                            // of those, how many a client of the extension added
}

func (c *consumer) member(sel selector) *member {
	for _, m := range c.members[sel.key] {
		if m.feed.selector == sel {
			return m
		}
	}
	return nil
}

func (c *consumer) allMembers() iter.Seq[*member] {
	return func(yield func(*member) bool) {
		for _, members := range c.members {
			for _, m := range members {
				if !yield(m) {
					return
				}
			}
		}
	}
}

func (c *consumer) subscribedTo(keys ...string) object {
	return object{"name": c.name, "id": c.id, "socket": c.socket, "events": keys, "online": c.holder != nil}
}

// announce tells tyo-mq's clients that a client of the extension has claimed a
// name. What is not withdrawn when the connection closes is withdrawn then.
func (p *peer) announce(role messaging.Role, name string) (withdraw func()) {
	r, h := p.admitted().realm.registry, &holder{role: role, name: name, id: p.id, peer: p}
	r.add(h)
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.withdraw(h, false)
	}
}

// announceSubscription tells the tyo-mq producer from that a consumer of the
// extension has subscribed to it.
func (p *peer) announceSubscription(consumerName, from, pattern string) {
	r := p.admitted().realm.registry
	r.mu.Lock()
	defer r.mu.Unlock()
	cons := r.consumers[consumerName]
	if from == "" || cons == nil || cons.holder == nil || cons.holder.peer != p {
		return
	}
	if pattern == "" || pattern == "#" {
		pattern = sio.AllEvents
	}
	key := sio.Key(from, pattern)
	if _, known := cons.follows[from][key]; !known && cons.watched < p.server.limits.MaxSubscriptions {
		cons.watched++
		r.follow(cons, from, key)
	}
	r.announceSubscription(cons, from, key)
}

func (r *registry) announceSubscription(cons *consumer, producer, key string) {
	if producer != sio.AnyProducer {
		r.producer(producer).hear("SUBSCRIBE-TO", cons.subscribedTo(key))
		return
	}
	for name := range r.producers {
		r.producer(name).hear("SUBSCRIBE-TO", cons.subscribedTo(key))
	}
}

// producer returns the holder that has a name's presence, or nil.
func (r *registry) producer(name string) *holder {
	if holders := r.producers[name]; len(holders) > 0 {
		return holders[len(holders)-1]
	}
	return nil
}

// consumer returns the consumer with a name, adding it if it is new.
func (r *registry) consumer(name string) *consumer {
	if r.consumers[name] == nil {
		r.consumers[name] = &consumer{
			name: name, id: name, left: time.Now(),
			members: make(map[string][]*member), follows: make(map[string]map[string]struct{}),
		}
	}
	return r.consumers[name]
}

func (r *registry) dropConsumer(cons *consumer) {
	for producer := range cons.follows {
		removeFrom(r.followers, producer, cons)
	}
	delete(r.consumers, cons.name)
}

func (r *registry) follow(cons *consumer, producer, key string) {
	if producer != sio.AnyProducer {
		addTo(cons.follows, producer, key)
		addTo(r.followers, producer, cons)
	}
}

func (r *registry) unfollow(cons *consumer, producer, key string) {
	if removeFrom(cons.follows, producer, key); cons.follows[producer] == nil {
		removeFrom(r.followers, producer, cons)
	}
}

// add records a name that the broker has granted.
func (r *registry) add(h *holder) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if addTo(r.holders, h.peer, h); h.role == messaging.RoleProducer {
		r.addProducer(h)
		return
	}
	cons := r.consumer(h.name)
	// A tyo-mq client leaves the registry before it frees its name, so if one is
	// here, h's session has ended since its claim.
	if cons.holder != nil && cons.holder.client != nil {
		return
	}
	cons.holder, cons.id, cons.socket = h, h.id, h.peer.id
	for producer := range cons.follows {
		r.producer(producer).hear("CONNECT", object{"event": "CONNECT", "socket": h.peer.id, "id": h.id, "consumer": h.name})
	}
	if h.client != nil {
		r.resume(cons, h.client)
	}
}

func (r *registry) addProducer(h *holder) {
	if previous := r.producer(h.name); previous != nil && previous.client != nil && h.client != nil {
		previous.client.emit("ERROR", "The same producer newly joined")
	}
	// A client of the extension has no use for presence events, so it does not
	// take them from one that has.
	if holders := r.producers[h.name]; h.client == nil && len(holders) > 0 {
		r.producers[h.name] = slices.Insert(holders, 0, h)
		return
	}
	r.producers[h.name] = append(r.producers[h.name], h)
	for cons := range r.followers[h.name] {
		h.hear("SUBSCRIBE-TO", cons.subscribedTo(slices.Sorted(maps.Keys(cons.follows[h.name]))...))
	}
	r.announceProducer(h)
}

func (r *registry) announceProducer(h *holder) {
	for cons := range r.followers[h.name] {
		cons.holder.hear("CONNECT", object{"event": "CONNECT", "socket": h.peer.id, "producer": h.name})
	}
}

// renewProducer serves a repeated PRODUCER, which is how a client shows newer
// subscribers that it is online, or takes the name's presence back.
func (r *registry) renewProducer(h *holder) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.producer(h.name) == h {
		r.announceProducer(h)
		return
	}
	r.producers[h.name] = slices.DeleteFunc(r.producers[h.name], func(other *holder) bool { return other == h })
	r.addProducer(h)
}

// leave takes a connection's names and subscriptions offline.
func (r *registry) leave(p *peer, lost bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for h := range r.holders[p] {
		r.withdraw(h, lost)
	}
}

func (r *registry) withdraw(h *holder, lost bool) {
	if _, held := r.holders[h.peer][h]; !held {
		return
	}
	if removeFrom(r.holders, h.peer, h); h.role == messaging.RoleProducer {
		r.withdrawProducer(h)
		return
	}
	cons := r.consumers[h.name]
	if cons == nil || cons.holder != h { // a newer connection has the name
		return
	}
	cons.holder, cons.left = nil, time.Now()
	for m := range cons.allMembers() {
		r.detach(m, lost)
	}
	for producer := range cons.follows {
		r.producer(producer).hear("DISCONNECT", object{"event": "DISCONNECT", "socket": h.peer.id, "consumer": h.name})
	}
	if h.name == h.peer.id || len(cons.members)+len(cons.follows) == 0 {
		r.forget(cons, true)
	}
}

func (r *registry) withdrawProducer(h *holder) {
	if r.producers[h.name] = slices.DeleteFunc(r.producers[h.name], func(other *holder) bool { return other == h }); len(r.producers[h.name]) > 0 {
		return
	}
	delete(r.producers, h.name)
	for cons := range r.followers[h.name] {
		cons.holder.hear("DISCONNECT", object{"event": "DISCONNECT", "socket": h.peer.id, "producer": h.name})
	}
}

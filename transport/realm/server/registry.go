package server

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/ferrymq/ferry/messaging"
)

// A registry is a realm's names and tyo-mq subscriptions.
type registry struct {
	realm      *realm
	router     *router
	maxMembers int

	mu        sync.Mutex
	holders   map[*peer]map[*holder]struct{}
	producers map[string][]*holder // the last has the name's presence
	consumers map[string]*consumer
	followers map[string]map[*consumer]struct{} // by the producer that they name
	feeds     map[feedID]*feed
	queues    map[string]*feed // the stored ones, by the prefix of their msgIds
	groups    map[string]map[*feed]struct{}
	members   int
}

// A feed is one stream of messages: a consumer_id's copy of what a selector
// matches, or a group's. It gets a queue in the broker only when something must
// be kept; until then its messages go straight to sockets.
type feed struct {
	feedID
	spec            subscription // the latest
	eventName       string
	queue, idPrefix string // once it is stored
	members         map[*member]struct{}
	bound           bool
	acked           lateAcks

	// Changed under both the registry's lock and the router's.
	stored, durable bool
	online          []*intake
	// The router's own.
	next     int
	lastTurn uint64
}

type feedID struct {
	selector
	group, consumerID string // one or the other
}

func (s subscription) feedID() feedID {
	if s.Group != "" {
		return feedID{selector: s.selector(), group: s.Group}
	}
	return feedID{selector: s.selector(), consumerID: s.ConsumerID}
}

// queueName is readable, and its hash keeps apart the feeds that read alike.
func (id feedID) queueName() string {
	label := id.group + id.consumerID + "." + id.key
	hash := hashOf(fmt.Sprintf("%q %q %q %t %q %q", id.key, id.from, id.event, id.pattern, id.group, id.consumerID))
	return "tyo." + strings.ToValidUTF8(label[:min(len(label), 160)], "") + "." + hash[:24]
}

// A member is one consumer's subscription to a feed.
type member struct {
	consumer *consumer
	feed     *feed
	spec     subscription
	intake   *intake // nil while it is not receiving
}

// feedKey begins the broker's metadata key for a stored feed.
const feedKey = "feed/"

func newRegistry(realm *realm, x *router, maxMembers int) (*registry, error) {
	r := &registry{
		realm: realm, router: x, maxMembers: maxMembers,
		holders: make(map[*peer]map[*holder]struct{}), producers: make(map[string][]*holder),
		consumers: make(map[string]*consumer), followers: make(map[string]map[*consumer]struct{}),
		feeds: make(map[feedID]*feed), queues: make(map[string]*feed), groups: make(map[string]map[*feed]struct{}),
	}
	for key, value := range realm.broker.Metadata(feedKey) {
		var s subscription
		if err := json.Unmarshal([]byte(value), &s); err != nil {
			return nil, fmt.Errorf("the stored subscription %q is damaged: %w", key, err)
		}
		f := newFeed(s)
		r.feeds[f.feedID], f.durable = f, s.Durable
		if r.markStored(f); !f.durable {
			continue // its backlog waits for the next SUBSCRIBE
		}
		if r.bind(f); s.Consumer != "" && r.consumer(s.Consumer).member(f.selector) == nil {
			r.join(r.consumer(s.Consumer), f, s)
		}
	}
	return r, nil
}

func newFeed(s subscription) *feed {
	return &feed{feedID: s.feedID(), spec: s, eventName: s.eventName(), members: make(map[*member]struct{})}
}

func (r *registry) subscribe(h *holder, s subscription) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	cons, id := r.consumers[h.name], s.feedID()
	m := cons.member(id.selector)
	if err := r.checkRoom(h.client, m); err != nil {
		return err
	}
	f := r.feeds[id]
	if f == nil {
		f = newFeed(s)
	}
	if f.stored || s.Durable || s.terms.ack {
		if err := r.store(f); err != nil {
			return err
		}
	}
	if m != nil && m.feed != f {
		r.quit(m, false)
		m = nil
	}
	if m == nil {
		m = r.join(cons, f, s)
	}
	r.feeds[id], f.spec, m.spec = f, s, s
	r.router.update(func() { f.durable = s.Durable || f.durable && (f.group != "" || f.hasDurableMember()) })
	r.save(f)
	r.bind(f)
	r.announceSubscription(cons, s.Producer, id.key)
	r.attach(m, h.client)
	return h.client.deliveries.open(m.intake, s.terms)
}

func (f *feed) hasDurableMember() bool {
	for m := range f.members {
		if m.spec.Durable {
			return true
		}
	}
	return false
}

func (r *registry) checkRoom(c *client, existing *member) error {
	if limit := c.server.limits.MaxSubscriptions; c.subscriptions >= limit && (existing == nil || existing.intake == nil) {
		return refuse(http.StatusTooManyRequests, "The connection has its limit of %d subscriptions (max_subscriptions)", limit)
	}
	if existing == nil && r.members >= r.maxMembers {
		return refuse(http.StatusTooManyRequests, "The realm has its limit of %d subscriptions (max_realm_subscriptions)", r.maxMembers)
	}
	return nil
}

// store gives f a queue. It declares it even if f has one, as an administrator
// may have deleted that.
func (r *registry) store(f *feed) error {
	if _, err := r.realm.session.Declare(messaging.Topology{Queues: []messaging.Queue{{Name: f.queueName()}}}); err != nil || f.stored {
		return err
	}
	r.markStored(f)
	for _, in := range f.online {
		if err := in.client.deliveries.open(in, in.member.spec.terms); err != nil {
			in.Ended(err)
		}
	}
	return nil
}

func (r *registry) markStored(f *feed) {
	queue := f.queueName()
	r.router.update(func() { f.stored, f.queue, f.idPrefix = true, queue, idPrefix(queue) })
	r.queues[f.idPrefix] = f
}

// save records a stored feed, in the same commit as its queue or a later one.
func (r *registry) save(f *feed) {
	if !f.stored {
		return
	}
	s := f.spec
	if s.Durable = f.durable; f.group != "" {
		s.Consumer, s.ConsumerID = "", ""
	}
	r.realm.broker.SetMetadata(feedKey+f.queue, string(encode(s)))
}

// storeMatching gives a queue to each feed that a guaranteed message will reach.
func (r *registry) storeMatching(from, event string) error {
	feeds := r.router.unstored(from, event)
	if len(feeds) == 0 {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, f := range feeds {
		if f.bound && !f.stored {
			if err := r.store(f); err != nil {
				return err
			}
			r.save(f)
		}
	}
	return nil
}

func (r *registry) bind(f *feed) {
	if !f.bound {
		f.bound = true
		if r.router.bind(f); f.group != "" {
			addTo(r.groups, f.group, f)
		}
	}
}

// retire stops a feed that has no members from collecting, and forgets it once
// its queue holds nothing, dead letters included.
func (r *registry) retire(f *feed) {
	if f.bound {
		f.bound = false
		r.router.unbind(f)
		r.router.update(func() { f.durable = false })
		removeFrom(r.groups, f.group, f)
		r.save(f)
	}
	if f.stored {
		if q, _ := r.realm.broker.Queue(f.queue); q.Ready+q.Unsettled+q.Waiting+q.DeadLetters+q.Consumers > 0 {
			return
		}
		if err := r.realm.session.Remove(f.queue); err != nil {
			r.realm.log.Warn("an unused queue could not be deleted", zap.String("queue", f.queue), zap.Error(err))
			return
		}
		r.realm.broker.SetMetadata(feedKey+f.queue, "")
		delete(r.queues, f.idPrefix)
	}
	delete(r.feeds, f.feedID)
}

func (r *registry) join(cons *consumer, f *feed, s subscription) *member {
	m := &member{consumer: cons, feed: f, spec: s}
	f.members[m] = struct{}{}
	cons.members[f.key] = append(cons.members[f.key], m)
	r.members++
	r.follow(cons, s.Producer, f.key)
	return m
}

// remove takes a member out of its feed and its consumer.
func (r *registry) remove(m *member) {
	r.detach(m, false)
	cons, key := m.consumer, m.feed.key
	delete(m.feed.members, m)
	if cons.members[key] = slices.DeleteFunc(cons.members[key], func(other *member) bool { return other == m }); len(cons.members[key]) == 0 {
		delete(cons.members, key)
	}
	r.members--
	r.unfollow(cons, m.spec.Producer, key)
}

// quit ends a subscription at its consumer's wish. A durable group goes on
// collecting until its queue is deleted, as not all its members are known.
func (r *registry) quit(m *member, discardBacklog bool) {
	r.remove(m)
	f := m.feed
	if len(f.members) > 0 || f.durable && f.group != "" {
		return
	}
	if r.retire(f); discardBacklog && f.stored && f.group == "" && r.feeds[f.feedID] == f {
		_, _ = r.realm.session.Purge(f.queue) // it fails only if the queue is gone
		r.retire(f)
	}
}

func (r *registry) unsubscribe(h *holder, key string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, m := range slices.Clone(r.consumers[h.name].members[key]) {
		r.quit(m, true)
	}
}

// attach puts a member online. Its queue, if it has one, flows only once the
// intake is opened.
func (r *registry) attach(m *member, c *client) {
	if m.intake == nil {
		m.intake = &intake{client: c, member: m, feed: m.feed}
		c.subscriptions++
		r.router.update(func() { m.feed.online = append(m.feed.online, m.intake) })
	}
}

func (r *registry) detach(m *member, lost bool) {
	in, f := m.intake, m.feed
	if in == nil {
		return
	}
	m.intake = nil
	in.client.subscriptions--
	r.router.update(func() { f.online = slices.DeleteFunc(f.online, func(other *intake) bool { return other == in }) })
	in.client.deliveries.close(in, lost)
}

// resume restarts live delivery to a consumer that has come back. What was kept
// for it waits for its SUBSCRIBE, which shows that it is listening.
func (r *registry) resume(cons *consumer, c *client) {
	for m := range cons.allMembers() {
		if m.spec.Durable || r.checkRoom(c, m) != nil {
			continue
		}
		q, _ := r.realm.broker.Queue(m.feed.queue)
		if r.attach(m, c); q.Ready+q.Waiting == 0 {
			if err := c.deliveries.open(m.intake, m.spec.terms); err != nil {
				r.detach(m, false)
			}
		}
	}
}

// How long an offline name keeps the subscriptions that are not its own durable
// ones. A durable feed goes on collecting without it.
const (
	offlineLife          = 24 * time.Hour
	anonymousOfflineLife = 5 * time.Minute
)

func (r *registry) sweep(now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, cons := range r.consumers {
		anonymous := isAnonymous(cons.name)
		if away := now.Sub(cons.left); cons.holder == nil && (away > offlineLife || anonymous && away > anonymousOfflineLife) {
			r.forget(cons, anonymous)
		}
	}
	for _, f := range r.feeds {
		if len(f.online) > 0 {
			continue
		}
		_, exists := r.realm.broker.Queue(f.queue)
		if f.stored && !exists { // an administrator has deleted it
			for m := range f.members {
				if r.remove(m); m.consumer.holder == nil && len(m.consumer.members) == 0 {
					r.dropConsumer(m.consumer)
				}
			}
		}
		if len(f.members) == 0 && (!f.durable || !exists) {
			r.retire(f)
		}
	}
}

// forget drops what an offline consumer left, but for its own durable
// subscriptions unless its name will not return.
func (r *registry) forget(cons *consumer, forGood bool) {
	for _, m := range slices.Collect(cons.allMembers()) {
		if !forGood && m.spec.Durable && m.feed.group == "" {
			continue
		}
		if r.remove(m); len(m.feed.members) == 0 && !m.feed.durable {
			r.retire(m.feed)
		}
	}
	if len(cons.members) == 0 {
		r.dropConsumer(cons)
	}
}

// count returns how many consumers are remembered though offline, and how many
// feeds are collecting.
func (r *registry) count() (offline, feeds int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, cons := range r.consumers {
		if cons.holder == nil {
			offline++
		}
	}
	return offline, int(r.router.size.Load())
}

// describe returns the key and the consumer_id or group of a feed's queue.
func (r *registry) describe(queue string) (key, owner string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if f := r.queues[idPrefix(queue)]; f != nil {
		return f.key, f.group + f.consumerID
	}
	return "", ""
}

// isHeld reports whether any client is yet to acknowledge a msgId.
func (r *registry) isHeld(id string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	f := r.queues[id[:min(len(id), idPrefixLen)]]
	return f != nil && slices.ContainsFunc(f.online, func(in *intake) bool { return in.client.deliveries.holds(in, id) })
}

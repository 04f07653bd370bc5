package broker

import (
	"context"
	"fmt"

	"github.com/ferrymq/ferry/internal/record"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// A Batch is the messages of one Publish.
type Batch struct {
	Records []record.Record
	// Natives is nil, or holds each message's Native, which nobody changes
	// afterwards. A headers exchange sees one that is a string-keyed map.
	Natives []any
	// Mandatory makes a Topic or Exchange message that reaches no queue a
	// messaging.ErrNoRoute, as a Queue message always is.
	Mandatory bool
}

// Publish routes a batch, in order, before it returns, and keeps neither of
// its slices. It waits only while too much is unwritten, until ctx ends.
//
// done may be nil. It is called once, with no lock held, and must not block.
// It gets what driver.Link.Send would return, once the durable queues that the
// batch reached have it on disk: during Publish if there are none. So batches
// may complete out of order.
func (s *Session) Publish(ctx context.Context, batch Batch, done func(error)) {
	b := s.b
	b.mu.Lock()
	err := b.awaitRoom(ctx)
	if err == nil {
		err = s.usable()
	}
	stored := false
	if err == nil {
		stored, err = b.publish(batch)
	}
	if stored && done != nil {
		b.awaitCommit(confirmation(err, done))
		b.unlock()
		return
	}
	b.unlock()
	if done != nil {
		done(err)
	}
}

// Send is Publish for a Broker with no Store, where nothing waits.
func (s *Session) Send(batch Batch) error {
	if err := s.lock(); err != nil {
		return err
	}
	defer s.b.unlock()
	_, err := s.b.publish(batch)
	return err
}

func confirmation(routingErr error, done func(error)) func(error) {
	return func(commitErr error) {
		if commitErr == nil {
			done(routingErr)
			return
		}
		commitErr = fmt.Errorf("%w: %w: it cannot write to its store: %w", messaging.ErrUnconfirmed, messaging.ErrBlocked, commitErr)
		failures, ok := routingErr.(*messaging.BatchError) //nolint:errorlint // publish returns it bare
		if !ok {
			done(commitErr)
			return
		}
		for i, err := range failures.Errs {
			if err == nil {
				failures.Errs[i] = commitErr
			}
		}
		done(failures)
	}
}

// publish reports whether any message reached a queue that outlasts a restart.
func (b *Broker) publish(batch Batch) (stored bool, _ error) {
	if b.blocked != "" {
		b.stats.Refused += uint64(len(batch.Records))
		return false, fmt.Errorf("%w: %s", messaging.ErrBlocked, b.blocked)
	}
	var errs []error
	for i, r := range batch.Records {
		e := Entry{Record: r, Attempt: 1}
		if batch.Natives != nil {
			e.Detail = nativeDetail(batch.Natives[i])
		}
		targets, err := b.router.route(&e, batch.Mandatory)
		for _, q := range targets {
			if full := q.admit(e); full != nil {
				err = full
			} else if q.kept {
				stored = true
			}
		}
		if err == nil {
			b.stats.Published++
			continue
		}
		if errs == nil {
			errs = make([]error, len(batch.Records))
		}
		errs[i] = err
		b.stats.Refused++
	}
	if errs != nil {
		return stored, &messaging.BatchError{Errs: errs}
	}
	return stored, nil
}

// A router finds the queues that a message reaches, each once.
type router struct {
	b             *Broker
	topics        map[string]*Trie[*queue] // by From; "" is any publisher
	subscriptions int

	round     uint64
	targets   []*queue
	exchanges []*exchange
	add       func(*queue)
	addNamed  func(string)
}

func (r *router) init(b *Broker) {
	r.b, r.topics = b, map[string]*Trie[*queue]{}
	r.add = func(q *queue) {
		if q != nil && q.round != r.round {
			q.round = r.round
			r.targets = append(r.targets, q)
		}
	}
	r.addNamed = func(name string) { r.add(b.queues[name]) }
}

// route's result lasts until its next call.
func (r *router) route(e *Entry, mandatory bool) ([]*queue, error) {
	r.round++
	clear(r.targets)
	r.targets = r.targets[:0]
	to, delivered := e.Record.Route(), false
	switch to.Form {
	case record.ToQueue:
		if r.addNamed(to.Address); len(r.targets) == 0 {
			return nil, driver.NoQueue(to.Address)
		}
	case record.ToTopic:
		if t := r.topics[""]; t != nil {
			t.Match(to.Address, r.add)
		}
		if to.From != "" && r.topics[to.From] != nil {
			r.topics[to.From].Match(to.Address, r.add)
		}
		if hook := r.b.opts.Route; hook != nil {
			delivered = hook(e.Record, r.addNamed)
		}
	case record.ToExchange:
		x := r.b.exchanges[to.Address]
		if x == nil {
			return nil, driver.NoExchange(to.Address)
		}
		if x.spec.Internal && !e.deadLettered() {
			return nil, fmt.Errorf("%w: exchange %q is internal; publish to an exchange that is bound to it", messaging.ErrUnauthorized, to.Address)
		}
		r.routeFrom(x, to.RoutingKey, e)
	}
	if mandatory && !delivered && len(r.targets) == 0 {
		return nil, driver.ErrUnrouted
	}
	return r.targets, nil
}

// routeFrom follows bindings from x, visiting each exchange once.
func (r *router) routeFrom(x *exchange, key string, e *Entry) {
	visit := func(x *exchange) {
		if x != nil && x.round != r.round {
			x.round = r.round
			r.exchanges = append(r.exchanges, x)
		}
	}
	visit(x)
	for i := 0; i < len(r.exchanges); i++ { //nolint:intrange // visit lengthens it
		x, matched := r.exchanges[i], false
		x.routes.Match(x.routingKey(key), func(bound *binding) {
			if x.spec.Type != "headers" || matchHeaders(bound.spec.Arguments, e) {
				matched = true
				r.add(bound.queue)
				visit(bound.exchange)
			}
		})
		if !matched {
			visit(r.b.exchanges[x.alternate])
		}
	}
	clear(r.exchanges)
	r.exchanges = r.exchanges[:0]
}

func (r *router) subscribe(pattern, from string, q *queue) {
	if r.topics[from] == nil {
		r.topics[from] = &Trie[*queue]{}
	}
	r.topics[from].Add(pattern, q)
	r.subscriptions++
}

func (r *router) unsubscribe(pattern, from string, q *queue) {
	t := r.topics[from]
	if t.Remove(pattern, q); t.Len() == 0 {
		delete(r.topics, from)
	}
	r.subscriptions--
}

package broker

import (
	"crypto/sha256"
	"fmt"
	"reflect"
	"strings"

	"github.com/ferrymq/ferry/messaging"
)

type exchange struct {
	spec      messaging.Exchange
	alternate string
	routes    Trie[*binding]
	bindings  map[string]*binding // from it and to it
	round     uint64              // in which the router last reached it
}

func predeclaredExchanges() map[string]*exchange {
	exchanges := map[string]*exchange{}
	for name, kind := range map[string]string{
		"amq.direct": "direct", "amq.fanout": "fanout", "amq.topic": "topic", "amq.headers": "headers", "amq.match": "headers",
	} {
		exchanges[name], _ = newExchange(messaging.Exchange{Name: name, Type: kind})
	}
	return exchanges
}

func newExchange(spec messaging.Exchange) (*exchange, error) {
	x := &exchange{spec: spec, bindings: map[string]*binding{}}
	switch spec.Type {
	case "topic":
		x.routes.syntax = amqpSyntax
	case "direct", "fanout", "headers":
		x.routes.syntax = literalSyntax
	default:
		return nil, fmt.Errorf("%w: exchange %q has the type %q; this broker has direct, topic, fanout and headers", messaging.ErrUnsupported, spec.Name, spec.Type)
	}
	args := arguments{owner: fmt.Sprintf("exchange %q", spec.Name), values: spec.Arguments}
	x.alternate, _ = args.text("alternate-exchange")
	return x, args.check()
}

// routingKey is the part of a key that the exchange looks at.
func (x *exchange) routingKey(key string) string {
	if x.spec.Type == "fanout" || x.spec.Type == "headers" {
		return ""
	}
	return key
}

func (b *Broker) deleteExchange(x *exchange) {
	delete(b.exchanges, x.spec.Name)
	for _, bound := range x.bindings {
		b.unbind(bound)
	}
	if !x.spec.Transient {
		b.forget(exchangeKey + x.spec.Name)
	}
}

// A bindingSpec binds from an exchange or, if it names none, to topics.
type bindingSpec struct {
	messaging.Binding
	Pattern, From string `json:",omitempty"`
}

// key is the same for two specs that mean the same.
func (s bindingSpec) key() string {
	args := canonical(s.Arguments)
	if len(args) > messaging.MaxNameSize { // a Store's keys are short
		args = fmt.Sprintf("%x", sha256.Sum256([]byte(args)))
	}
	return fmt.Sprintf("%q %q %q %q %q %q %s", s.Queue, s.Pattern, s.From, s.Exchange, s.ToExchange, s.RoutingKey, args)
}

// A binding leads to a queue or to an exchange.
type binding struct {
	spec     bindingSpec
	key      string
	source   *exchange // nil for topics
	queue    *queue
	exchange *exchange
}

func (bound *binding) durable() bool {
	if bound.source != nil && bound.source.spec.Transient {
		return false
	}
	if bound.queue != nil {
		return bound.queue.kept
	}
	return !bound.exchange.spec.Transient
}

// destination returns the bindings of the queue or exchange that it leads to.
func (bound *binding) destination() map[string]*binding {
	if bound.queue != nil {
		return bound.queue.bindings
	}
	return bound.exchange.bindings
}

func (b *Broker) resolve(spec bindingSpec) (*binding, error) {
	bound := &binding{spec: spec, key: spec.key(), source: b.exchanges[spec.Exchange]}
	if spec.Pattern == "" && bound.source == nil {
		return nil, noExchange(spec.Exchange)
	}
	if spec.ToExchange != "" {
		if bound.exchange = b.exchanges[spec.ToExchange]; bound.exchange == nil {
			return nil, noExchange(spec.ToExchange)
		}
	} else if bound.queue = b.queues[spec.Queue]; bound.queue == nil {
		return nil, noQueue(spec.Queue)
	}
	return bound, nil
}

func (b *Broker) bind(spec bindingSpec) error {
	bound, err := b.addBinding(spec)
	if bound != nil && bound.durable() {
		b.define(bindingKey+bound.key, encodeDefinition(spec))
	}
	return err
}

// addBinding returns nil if the binding is there already.
func (b *Broker) addBinding(spec bindingSpec) (*binding, error) {
	bound, err := b.resolve(spec)
	if err != nil || bound.destination()[bound.key] != nil {
		return nil, err
	}
	if x := bound.source; x != nil {
		if _, _, ok := matchMode(spec.Arguments); !ok && x.spec.Type == "headers" {
			return nil, fmt.Errorf("%w: a binding from exchange %q has x-match %v; use all, any, all-with-x or any-with-x",
				messaging.ErrInvalid, x.spec.Name, spec.Arguments["x-match"])
		}
		x.routes.Add(x.routingKey(spec.RoutingKey), bound)
		x.bindings[bound.key] = bound
	} else {
		b.router.subscribe(spec.Pattern, spec.From, bound.queue)
	}
	bound.destination()[bound.key] = bound
	return bound, nil
}

func (b *Broker) unbind(bound *binding) {
	delete(bound.destination(), bound.key)
	if bound.durable() {
		b.forget(bindingKey + bound.key)
	}
	x := bound.source
	if x == nil {
		b.router.unsubscribe(bound.spec.Pattern, bound.spec.From, bound.queue)
		return
	}
	delete(x.bindings, bound.key)
	x.routes.Remove(x.routingKey(bound.spec.RoutingKey), bound)
	if x.spec.AutoDelete && x.routes.Len() == 0 && b.exchanges[x.spec.Name] == x {
		b.deleteExchange(x)
	}
}

func matchMode(args map[string]any) (all, withX, ok bool) {
	mode, set := args["x-match"]
	text, _ := mode.(string)
	text, withX = strings.CutSuffix(text, "-with-x")
	return !set || text == "all", withX, !set || text == "all" || text == "any"
}

// matchHeaders applies a headers exchange's binding. A nil value asks only
// that the header be present.
func matchHeaders(args map[string]any, e *Entry) bool {
	all, withX, _ := matchMode(args)
	for name, want := range args {
		if name == "x-match" || !withX && strings.HasPrefix(name, "x-") {
			continue
		}
		got, present := e.header(name)
		if matches := present && (want == nil || sameValue(got, want)); matches != all {
			return matches
		}
	}
	return all
}

// header prefers a typed header in Native to a plain one.
func (e *Entry) header(name string) (any, bool) {
	if m := reflect.ValueOf(e.native()); m.Kind() == reflect.Map && m.Type().Key().Kind() == reflect.String {
		if v := m.MapIndex(reflect.ValueOf(name).Convert(m.Type().Key())); v.IsValid() {
			return v.Interface(), true
		}
	}
	return e.Record.Header(name)
}

func noQueue(name string) error { return fmt.Errorf("queue %q %w", name, messaging.ErrNotFound) }

func noExchange(name string) error { return fmt.Errorf("exchange %q %w", name, messaging.ErrNotFound) }

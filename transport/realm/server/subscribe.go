package server

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/ferrymq/ferry/internal/validate"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// The codes of tyo-mq's ERROR event.
const (
	codeNoName    = -1
	codeDuplicate = -3
	codeAnonymous = -4
)

// A subscription is what a SUBSCRIBE asks for. A durable one is stored as JSON.
type subscription struct {
	Producer   string `json:"producer"`
	Event      string `json:"event"`
	Topic      bool   `json:"topic,omitempty"`
	Group      string `json:"group,omitempty"`
	Consumer   string `json:"consumer,omitempty"`
	ConsumerID string `json:"consumer_id,omitempty"`
	Durable    bool   `json:"durable,omitempty"`

	terms terms
}

// terms say how a subscription's deliveries are acknowledged.
type terms struct {
	ack            bool
	timeout, delay time.Duration
	maxAttempts    int
	exponential    bool
}

// maxBackoff is where an exponential delay stops doubling.
const maxBackoff = time.Hour

// retryDelay is the wait after an attempt that timed out.
func (t terms) retryDelay(attempt int) time.Duration {
	delay := t.delay
	if t.exponential && delay < maxBackoff {
		delay = time.Duration(min(float64(delay)*math.Exp2(float64(attempt-1)), float64(maxBackoff)))
	}
	return min(delay, validate.MaxDuration).Truncate(time.Millisecond)
}

var errNoEvent = errors.New("SUBSCRIBE needs an event")

// parseSubscription also returns the id at which the consumer hears of presence.
func parseSubscription(arg []byte) (s subscription, presenceID string, err error) {
	f := fieldsIn(fieldsIn(arg).raw("options"), arg)
	retry := fieldsIn(f.raw("retry"))
	mode, backoff := f.name("mode"), retry.name("backoff")
	s = subscription{
		Producer: cmp.Or(f.name("producer"), sio.Anonymous), Event: f.name("event"), Topic: mode == "topic", Group: f.name("group"),
		Consumer: f.name("consumer"), ConsumerID: f.name("consumer_id", "consumerId", "id"), Durable: f.flag("durable"),
		terms: terms{
			ack:     f.flag("ack", "manual_ack", "require_ack", "requireAck", "manualAck"),
			timeout: f.duration(30*time.Second, "ack_timeout", "ackTimeout"),
			delay:   retry.duration(5*time.Second, "delay"), exponential: backoff == "exponential",
		},
	}
	if presenceID = f.name("id"); s.Event == "" && f.name("scope") == "all" {
		s.Event = sio.AllEvents
	}
	attempts, badAttempts := strconv.ParseUint(cmp.Or(strings.Trim(string(retry.raw("max_attempts", "maxAttempts")), `"`), "0"), 10, 31)
	s.terms.maxAttempts = cmp.Or(int(attempts), 3)
	switch {
	case f.err != nil || retry.err != nil:
		err = cmp.Or(f.err, retry.err)
	case s.Event == "":
		err = errNoEvent
	case mode != "" && !s.Topic:
		err = refuse(http.StatusBadRequest, `mode must be "topic" or null`)
	case backoff != "" && backoff != "fixed" && !s.terms.exponential:
		err = refuse(http.StatusBadRequest, `retry.backoff must be "fixed" or "exponential"`)
	case badAttempts != nil:
		err = refuse(http.StatusBadRequest, "retry.max_attempts must be a positive whole number")
	}
	return s, presenceID, err
}

// A selector is the messages that a subscription matches, and the key under
// which they arrive.
type selector struct {
	key     string
	from    string // empty for any producer
	event   string // in lower case; empty for all
	pattern bool   // event has wildcards
}

func (s subscription) selector() selector {
	sel := selector{key: sio.Key(s.Producer, s.Event), event: sio.Lower(s.Event)}
	if s.Producer != sio.AnyProducer && !s.Topic {
		sel.from = s.Producer
	}
	if s.Topic {
		sel.pattern = strings.ContainsAny(s.Event, "+#")
	} else if s.Event == sio.AllEvents {
		sel.event = ""
	}
	return sel
}

// eventName is the event as which the subscription's messages arrive.
func (s subscription) eventName() string {
	if s.Event == sio.AllEvents && !s.Topic {
		return allEventsName(s.Producer)
	}
	return "CONSUME-" + sio.Key(s.Producer, s.Event)
}

func allEventsName(producer string) string {
	return "CONSUME-" + sio.Lower(producer) + "-" + sio.AllEvents
}

func (c *client) onProducer(e event) {
	f := fieldsIn(e.arg)
	name, id := f.name("name"), f.name("id")
	ttl, hasTTL, err := parseDuration("default_ttl", f.raw("default_ttl"))
	if err = cmp.Or(f.err, err); err != nil {
		c.reject(reasonMalformed, http.StatusBadRequest, err.Error())
		return
	}
	if !hasTTL {
		ttl = defaultTTL
	}
	if h := c.producers[name]; h != nil {
		c.access.realm.registry.renewProducer(h)
	}
	if h := c.register(messaging.RoleProducer, name, id); h != nil {
		h.defaultTTL = ttl
	}
}

func (c *client) onConsumer(e event) {
	f := fieldsIn(e.arg)
	if name, id := f.name("name"), f.name("id"); f.err != nil {
		c.reject(reasonMalformed, http.StatusBadRequest, f.err.Error())
	} else {
		c.register(messaging.RoleConsumer, name, id)
	}
}

// register gives the client a name, or tells it why not and returns nil.
func (c *client) register(role messaging.Role, name, id string) *holder {
	names := &c.consumers
	if role == messaging.RoleProducer {
		names = &c.producers
	}
	if h := (*names)[name]; h != nil {
		return h
	}
	if name == "" {
		c.reject(reasonMalformed, codeNoName, fmt.Sprintf("A %v needs a name", role))
		return nil
	}
	if err := c.access.checkName(name); err != nil {
		c.reject(reasonNames, codeAnonymous, err.Error())
		c.end(errExpelled)
		return nil
	}
	if limit := c.server.limits.MaxNames; len(c.producers)+len(c.consumers) >= limit {
		c.rejectCount(reasonNames, fmt.Sprintf("The connection has its limit of %d names (max_names)", limit))
		return nil
	}
	if c.claim(role, name) != nil {
		c.reject(reasonNames, codeDuplicate, fmt.Sprintf("Duplicate consumer name: '%s' is already registered. Give each instance a name of its own.", name))
		c.end(errExpelled)
		return nil
	}
	if *names == nil {
		*names = make(map[string]*holder)
	}
	h := &holder{role: role, name: name, id: cmp.Or(id, c.id), peer: c.peer, client: c}
	(*names)[name] = h
	c.access.realm.registry.add(h)
	return h
}

// handoverWait is how long a taken name is given to come free: a client that
// has just closed one socket may be quicker on the next than the server is.
const handoverWait = 250 * time.Millisecond

// claim holds a name until the client's session ends.
func (c *client) claim(role messaging.Role, name string) error {
	_, err := c.session.Claim(role, name)
	if !errors.Is(err, messaging.ErrNameTaken) {
		return err
	}
	free := make(chan struct{}, 1)
	stop, err := c.session.Watch(role, name, func(online bool) {
		if !online && len(free) == 0 {
			free <- struct{}{}
		}
	})
	if err != nil {
		return err
	}
	defer stop()
	select {
	case <-free:
	case <-time.After(handoverWait):
	}
	_, err = c.session.Claim(role, name)
	return err
}

func (c *client) onSubscribe(e event) {
	s, presenceID, err := parseSubscription(e.arg)
	if err == nil && c.access.realm.name == everyRealm && (s.Durable || s.terms.ack) {
		err = refuse(http.StatusBadRequest, "Realm '*' only listens in: its subscriptions cannot be durable or acknowledged")
	}
	if errors.Is(err, errNoEvent) {
		c.server.refused(reasonMalformed)
		c.emit("ERROR", err.Error())
		return
	} else if err != nil {
		c.reject(reasonMalformed, http.StatusBadRequest, err.Error())
		return
	}
	s.Consumer = cmp.Or(s.Consumer, c.defaultConsumer())
	s.ConsumerID = cmp.Or(s.ConsumerID, s.Consumer)
	h := c.register(messaging.RoleConsumer, s.Consumer, presenceID)
	if h == nil {
		return
	}
	c.subscribed = true
	if err := c.access.realm.registry.subscribe(h, s); statusOf(err) == http.StatusTooManyRequests {
		c.rejectCount(reasonSubscriptions, err.Error())
	} else if err != nil {
		c.reportUnstored(err)
	}
}

// defaultConsumer names the consumer of a SUBSCRIBE that names none.
func (c *client) defaultConsumer() string {
	for name := range c.consumers {
		if len(c.consumers) == 1 {
			return name
		}
	}
	return sio.Anonymous + "-" + c.id
}

func (c *client) onUnsubscribe(e event) {
	key, ok := sio.String(e.arg)
	if !ok {
		c.reject(reasonMalformed, http.StatusBadRequest, `UNSUBSCRIBE takes the subscription's key as a string, such as "producer-event"`)
		return
	}
	c.settled = true
	for _, h := range c.consumers {
		c.access.realm.registry.unsubscribe(h, sio.Lower(key))
	}
}

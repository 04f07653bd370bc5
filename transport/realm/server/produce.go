package server

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/google/uuid"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/internal/record"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// defaultTTL is how long a tyo-mq client's message is kept unless it says.
const defaultTTL = 24 * time.Hour

// A production is the fields of a PRODUCE, as raw JSON.
type production struct {
	event, from, message, to, enc []byte
	ttl, lifespan                 []byte
	method, broadcast, group      []byte
	guaranteed                    bool
}

func parseProduction(arg []byte) (p production) {
	for key, value := range sio.Members(arg) {
		switch string(key) {
		case "event":
			p.event = value
		case "from":
			p.from = value
		case "message":
			p.message = value
		case "to":
			p.to = value
		case "enc":
			p.enc = value
		case "ttl":
			p.ttl = value
		case "lifespan":
			p.lifespan = value
		case "method":
			p.method = value
		case "broadcast":
			p.broadcast = value
		case "group":
			p.group = value
		case "guaranteed", "guaranteed_delivery", "guaranteedDelivery", "durable":
			p.guaranteed = p.guaranteed || sio.Truthy(value)
		case "delivery", "delivery_mode":
			p.guaranteed = p.guaranteed || string(value) == `"guaranteed"`
		}
	}
	return p
}

func (c *client) onProduceChunk(e event) {
	_, whole, err := c.chunks.Add(e.arg)
	if err == nil && whole != nil {
		err = sio.Check(whole, c.envelopeDepth())
	}
	switch {
	case errors.Is(err, sio.ErrTooLarge):
		c.reject(reasonSize, http.StatusRequestEntityTooLarge, err.Error())
	case err != nil:
		c.rejectJSON(err)
	case whole != nil:
		c.onProduce(event{arg: whole})
	}
}

func (c *client) onProduce(e event) {
	switch err := c.produce(parseProduction(e.arg), e.attachments); {
	case err == nil:
	case errors.Is(err, errTooBig):
		c.rejectSize()
	case errors.Is(err, messaging.ErrInvalid):
		c.reject(reasonMalformed, http.StatusBadRequest, err.Error())
	default:
		c.reportUnstored(err)
	}
}

func (c *client) produce(p production, attachments [][]byte) error {
	topic, topicErr := parseName("event", p.event)
	from, fromErr := parseName("from", p.from)
	if err := cmp.Or(topicErr, fromErr); err != nil {
		return err
	}
	if topic == "" {
		return refuse(http.StatusBadRequest, "PRODUCE needs an event")
	}
	from = cmp.Or(from, sio.Anonymous)
	ttl, err := c.ttlOf(p, from)
	if err != nil {
		return err
	}
	now := time.Now()
	m := driver.Outbound{Message: messaging.Message{Topic: topic, ID: uuid.NewString(), Timestamp: now}}
	marks, err := setBody(&m.Message, p, attachments, c.server.limits.MaxMessageSize)
	if err != nil {
		return err
	}
	if ttl >= 0 {
		m.TTL, m.Expires = ttl, now.Add(ttl)
	}
	if ttl == 0 {
		marks += markLiveOnly
	}
	r := c.access.realm
	if string(p.method) == `"broadcast"` {
		return c.broadcast(p, newRecord(&m, from, marks+markBroadcast))
	}
	if p.guaranteed {
		marks += markGuaranteed
		if err := r.registry.storeMatching(from, topic); err != nil {
			return err
		}
	}
	c.publish(newRecord(&m, from, marks))
	return nil
}

// ttlOf is negative for a message that never expires.
func (c *client) ttlOf(p production, from string) (time.Duration, error) {
	if ttl, ok, err := parseDuration("ttl", p.ttl); ok || err != nil {
		return ttl, err
	}
	if ttl, ok, err := parseDuration("lifespan", p.lifespan); ok && ttl != -time.Second || err != nil {
		return ttl, err
	}
	if producer := c.producers[from]; producer != nil {
		return producer.defaultTTL, nil
	}
	return defaultTTL, nil
}

func (c *client) publish(rec record.Record) {
	c.access.realm.produced.Add(1)
	c.storing.Add(1)
	c.session.Publish(c.life, broker.Batch{Records: []record.Record{rec}}, c.onStored)
}

func (c *client) stored(err error) {
	if failures, ok := errors.AsType[*messaging.BatchError](err); ok {
		err = failures.Errs[0]
	}
	if err != nil {
		c.reportUnstored(err)
	}
	c.storing.Done()
}

func (c *client) reportUnstored(err error) {
	c.emit("ERROR", object{"code": http.StatusServiceUnavailable, "message": fmt.Sprintf("Not stored: %v", err)})
}

// broadcast sends rec to tyo-mq clients whatever they subscribe to. To a Go
// consumer, a broadcast to the realm is an ordinary message on its topic.
func (c *client) broadcast(p production, rec record.Record) error {
	scope, _ := sio.String(p.broadcast)
	group, err := parseName("group", p.group)
	switch r := c.access.realm; {
	case err != nil:
		return err
	case scope == "realm" || isAbsent(p.broadcast) && group == "":
		r.registry.broadcastToRealm(&message{Record: rec})
		c.publish(rec)
	case group != "" && (scope == "group" || isAbsent(p.broadcast)):
		r.produced.Add(1)
		r.registry.broadcastToGroup(group, &message{Record: rec})
	default:
		return refuse(http.StatusBadRequest, `broadcast must be "realm", or "group" with a group`)
	}
	return nil
}

func (r *registry) broadcastToRealm(m *message) {
	route := m.Route()
	names := []string{
		sio.Lower(route.From) + "-TM-ALL-CONSUME",
		"CONSUME-" + route.Address,
		"CONSUME-" + sio.Key(route.From, route.Address),
		"CONSUME-" + sio.Key(sio.AnyProducer, route.Address),
		allEventsName(route.From),
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for p, held := range r.holders {
		for h := range held {
			if h.client != nil && p.ctx.Err() == nil {
				size := len(m.Record) // the five share it
				for _, name := range names {
					h.client.put(outItem{message: m, event: name, whole: true}, size)
					size = 0
				}
			}
			break
		}
	}
}

func (r *registry) broadcastToGroup(group string, m *message) {
	r.mu.Lock()
	defer r.mu.Unlock()
	reached := make(map[*consumer]bool)
	for f := range r.groups[group] {
		for _, in := range f.online {
			if !reached[in.member.consumer] {
				reached[in.member.consumer] = true
				in.client.put(outItem{message: m, event: f.eventName}, len(m.Record))
			}
		}
	}
}

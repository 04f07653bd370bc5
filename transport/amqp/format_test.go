package amqp_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/amqp"
)

// The tests here pin what docs/rabbitmq.md says is stored at the broker. Other
// versions of Ferry read it, so a change needs a migration.

func TestStoredQueues(t *testing.T) {
	v := newVhost(t)
	c, raw := connect(t, v.URL()), rawChannel(t, v.URL())
	for _, tc := range []struct {
		cfg             subConfig
		expires, others int64
	}{
		{subConfig{Topic: "durable", Queue: "jobs", Retry: soon}, 0, 0},
		{subConfig{Topic: "temporary", Retry: soon}, 60_000, 75_000},
	} {
		tp := c.tap(tc.cfg)
		q := tp.Queue()
		equal(t, "the queues before a failure", queueNames(t, v, q), []string{q})
		c.publish(message{Topic: tc.cfg.Topic})
		tp.next("", messaging.Requeue)
		tp.next("", messaging.Drop)
		c.awaitDeadLetters(q, 1)

		expiry := map[string]int64{q: tc.expires}
		for _, kind := range []string{"dead", "suspect", "retry-2s", "retry-16s", "retry-2m", "retry-long"} {
			expiry["ferry."+kind+"."+q] = tc.others
		}
		names := queueNames(t, v, q)
		equal(t, "the number of queues", len(names), len(expiry))
		for _, name := range names {
			args := amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": int64(2147483647)}
			if expires, ok := expiry[name]; !ok {
				t.Fatalf("unexpected queue %q", name)
			} else if expires > 0 {
				args["x-expires"] = expires
			}
			declareRaw(t, raw, name, true, args) // refused if they differ
		}
		check(t, tp.Close(t.Context()))
		if tc.expires == 0 {
			check(t, c.Admin().DeleteQueue(t.Context(), q))
		}
		equal(t, "the queues left", queueNames(t, v, q), nil)
	}
}

func TestStoredHeaders(t *testing.T) {
	v := newVhost(t)
	c := connect(t, v.URL())
	pub, err := c.Publisher(t.Context(), messaging.PublisherConfig{Name: "shop"})
	check(t, err)
	cfg := subConfig{Queue: "q", Topic: "a/+", From: "shop", Retry: messaging.RetryPolicy{Delay: time.Hour}}
	tp := c.tap(cfg)
	start := time.Now()
	m := message{Topic: "a/b.c", Key: "k", TTL: 2 * time.Hour, UserID: "guest"}
	check(t, pub.Publish(t.Context(), m, m))
	tp.next("", messaging.Requeue)
	check(t, receive(t, tp.deliveries).Settle(messaging.Drop, errors.New("why")))
	check(t, tp.Close(t.Context()))
	check(t, pub.Publish(t.Context(), m))

	// stored replaces each time with its distance from start, to the minute.
	stored := func(queue, expiration string) amqp.Table {
		d := getRaw(t, v, queue)
		equal(t, "the expiration in "+queue, d.Expiration, expiration)
		for name, unit := range map[string]int64{"ferry-expires": 1e6, "ferry-due": 1e6, "ferry-wake": 1e6, "ferry-dead-at": 1} {
			if at, ok := d.Headers[name].(int64); ok {
				d.Headers[name] = time.Unix(0, at*unit).Sub(start).Truncate(time.Minute)
			}
		}
		return withoutCounts(d.Headers)
	}
	equal(t, "a message", stored("q", "7200000"), amqp.Table{"ferry-from": "shop", "ferry-key": "k", "ferry-expires": 2 * time.Hour})
	equal(t, "a retry", stored("ferry.retry-long.q", ""), amqp.Table{
		"ferry-from": "shop", "ferry-key": "k", "ferry-expires": 2 * time.Hour, "ferry-ttl": int64(2 * time.Hour),
		"ferry-exchange": "ferry", "ferry-routing-key": "a.b/c", "ferry-user": "guest",
		"ferry-attempt": int64(2), "ferry-due": time.Hour, "ferry-wake": 5 * time.Minute,
	})
	equal(t, "a dead letter", stored("ferry.dead.q", ""), amqp.Table{
		"ferry-from": "shop", "ferry-key": "k", "ferry-ttl": int64(2 * time.Hour),
		"ferry-exchange": "ferry", "ferry-routing-key": "a.b/c", "ferry-user": "guest",
		"ferry-reason": "why", "ferry-dead-at": time.Duration(0),
	})

	c.publish(message{Queue: "q"})
	equal(t, "a plain message's headers", len(stored("q", "")), 0)
}

func TestStoredCall(t *testing.T) {
	v := newVhost(t)
	c := connect(t, v.URL())
	c.declare("q")
	rpc, err := c.RPC(t.Context(), messaging.RPCConfig{Timeout: time.Hour})
	check(t, err)
	result := make(chan error, 1)
	go func() {
		_, err := rpc.Call(t.Context(), message{Queue: "q"})
		result <- err
	}()
	request := getRaw(t, v, "q")
	deadline, _ := request.Headers["ferry-call"].(int64)
	equal(t, "the time to the deadline", time.Until(time.UnixMilli(deadline)).Round(10*time.Minute), time.Hour)
	equal(t, "the headers", len(withoutCounts(request.Headers)), 1)
	equal(t, "the reply queue is Ferry's", strings.HasPrefix(request.ReplyTo, "ferry.reply."), true)
	publishRaw(t, rawChannel(t, v.URL()), "", request.ReplyTo, amqp091.Publishing{
		CorrelationId: request.CorrelationId, Headers: amqp.Table{"ferry-error-code": "code", "ferry-error": "text"},
	})
	remote, _ := errors.AsType[*messaging.RemoteError](receive(t, result))
	equal(t, "the failure", remote, &messaging.RemoteError{Code: "code", Message: "text"})
}

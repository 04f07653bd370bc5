package faulttest

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"testing"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/internal/rabbittest"
	"github.com/ferrymq/ferry/messaging"
)

func startDirect(t *testing.T) *scene {
	t.Helper()
	t.Parallel()
	return startScene(t, setup{vhost: rabbittest.Shared(t).Vhost(t)})
}

// deleteQueues deletes, behind Ferry's back, the queues that match. What they
// hold goes with them, so the ledger forgets what it has accounted for.
func deleteQueues(s *scene, match func(rabbittest.Queue) bool) {
	s.t.Helper()
	s.drain()
	s.ledger.closeBooks()
	queues, err := s.vhost.Queues()
	check(s.t, err)
	asOperator(s.t, s.vhost, func(ch *amqp091.Channel) error {
		err := errors.New("no queue matches")
		for _, q := range queues {
			if match(q) {
				if _, err = ch.QueueDelete(q.Name, false, false, false); err != nil {
					break
				}
			}
		}
		return err
	})
}

func TestQueueDeleted(t *testing.T) {
	s := startDirect(t)
	for _, r := range []route{viaQueue, viaTopic, viaQueue} {
		s.events.expect(t, messaging.EventSubscribed, func() {
			deleteQueues(s, func(q rabbittest.Queue) bool { return q.Name == s.subs[r].Queue() })
		})
		s.startLoad()
		s.awaitProgress(10)
	}
	s.finish()
}

func TestRetryAndDeadLetterQueuesDeleted(t *testing.T) {
	s := startDirect(t)
	deleteQueues(s, func(q rabbittest.Queue) bool { return q.Name != jobsQueue && strings.Contains(q.Name, jobsQueue) })
	s.startLoad()
	s.awaitProgress(50)
	s.finish()
}

// The broker tells nobody when bindings go with their exchange, so the
// subscriber, which is on a connection of its own, has to find out.
func TestExchangeDeleted(t *testing.T) {
	t.Parallel()
	orders := messaging.Topology{Exchanges: []messaging.Exchange{{Name: "orders"}}}
	bound := orders
	bound.Queues = []messaging.Queue{{Name: "billing"}}
	bound.Bindings = []messaging.Binding{{Exchange: "orders", Queue: "billing", RoutingKey: "new"}}
	for exchange, c := range map[string]struct {
		subscription messaging.SubscriptionConfig
		message      messaging.Message
	}{
		"ferry":  {messaging.SubscriptionConfig{Topic: "orders/+"}, messaging.Message{Topic: "orders/new"}},
		"orders": {messaging.SubscriptionConfig{Queue: "billing", Topology: bound}, messaging.Message{Exchange: "orders", RoutingKey: "new"}},
	} {
		t.Run(exchange, func(t *testing.T) {
			s := startDirect(t)
			ctx := within(t, 2*patience)
			publisher, err := s.conn.Publisher(ctx, messaging.PublisherConfig{Topology: orders, Mandatory: true})
			check(t, err)
			for range 2 { // the first to an exchange opens no lasting channel
				if err := publisher.Publish(ctx, c.message); !errors.Is(err, messaging.ErrNoRoute) {
					t.Fatalf("with no subscriber Publish gave %v, want ErrNoRoute", err)
				}
			}
			s.rebase()

			subscriber, _ := open(t, s.vhost.URL())
			consumer, err := subscriber.Consumer(ctx, messaging.ConsumerConfig{})
			check(t, err)
			got := make(chan struct{}, 16)
			_, err = consumer.Subscribe(ctx, c.subscription, func(context.Context, *messaging.Delivery) (messaging.ConsumerStatus, error) {
				got <- struct{}{}
				return messaging.Ack, nil
			})
			check(t, err)
			check(t, publisher.Publish(ctx, c.message))
			receive(t, "the first message", got)

			asOperator(t, s.vhost, func(ch *amqp091.Channel) error { return ch.ExchangeDelete(exchange, false, false) })
			s.startLoad()
			eventually(t, func() error { return publisher.Publish(ctx, c.message) })
			receive(t, "a message after the deletion", got)
			check(t, subscriber.Close(ctx))
			check(t, publisher.Close(ctx))
			s.finish()
		})
	}
}

func TestQueueFull(t *testing.T) {
	s := startDirect(t)
	const limit = 10
	ctx := within(t, patience)
	topology := messaging.Topology{Queues: []messaging.Queue{{Name: "narrow", MaxLength: limit}}}
	publisher, err := s.conn.Publisher(ctx, messaging.PublisherConfig{Topology: topology, MaxAttempts: 2})
	check(t, err)
	confirmed := 0
	for ; ; confirmed++ {
		if err = publisher.Publish(ctx, messaging.Message{Queue: "narrow", ID: strconv.Itoa(confirmed)}); err != nil {
			break
		}
		if confirmed > 10*limit {
			t.Fatalf("a queue of %d took %d messages", limit, confirmed)
		}
	}
	if !errors.Is(err, messaging.ErrUnconfirmed) || confirmed < limit {
		t.Fatalf("after %d messages Publish gave %v, want ErrUnconfirmed after at least %d", confirmed, err, limit)
	}
	s.awaitProgress(10)

	// Each message is retried once, and finds the queue full when it is due.
	var retried sync.Map
	gate, release := context.WithCancel(ctx)
	defer release()
	sub, err := s.consumer.Subscribe(ctx,
		messaging.SubscriptionConfig{Queue: "narrow", Topology: topology, Prefetch: 1, Retry: messaging.RetryPolicy{Delay: s.retryDelay}},
		func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
			if d.ID != "0" {
				<-gate.Done()
			}
			if d.Attempt == 1 {
				return messaging.Requeue, nil
			}
			retried.Store(d.ID, true)
			return messaging.Ack, nil
		})
	check(t, err)
	for publisher.Publish(ctx, messaging.Message{Queue: "narrow", ID: strconv.Itoa(confirmed)}) == nil {
		confirmed++
	}
	s.awaitProgress(25)
	release()
	eventually(t, func() error {
		for n := range confirmed {
			if _, ok := retried.Load(strconv.Itoa(n)); !ok {
				return fmt.Errorf("the retry of message %d has not come", n)
			}
		}
		return nil
	})
	check(t, publisher.Publish(ctx, messaging.Message{Queue: "narrow"}))
	check(t, sub.Close(ctx))
	check(t, publisher.Close(ctx))
	s.finish()
}

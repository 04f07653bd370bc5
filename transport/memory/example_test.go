package memory_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/memory"
)

// startBilling is the code under test: it issues an invoice for each order.
func startBilling(ctx context.Context, conn messaging.Connection) error {
	publisher, err := conn.Publisher(ctx, messaging.PublisherConfig{})
	if err != nil {
		return err
	}
	consumer, err := conn.Consumer(ctx, messaging.ConsumerConfig{})
	if err != nil {
		return err
	}
	orders := messaging.SubscriptionConfig{Queue: "orders", Retry: messaging.RetryPolicy{MaxAttempts: 11, Delay: time.Minute, Backoff: 1}}
	_, err = consumer.Subscribe(ctx, orders, func(ctx context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
		if len(d.Body) == 0 {
			return messaging.Drop, errors.New("empty order")
		}
		return messaging.Ack, publisher.Publish(ctx, messaging.Message{Topic: "invoices/issued", Body: d.Body})
	})
	return err
}

func ExampleBroker() {
	ctx := context.Background()
	broker := memory.NewBroker() // in a test: conn, broker := memory.Open(t)
	defer broker.Close()
	conn := must(transport.Open(ctx, broker.URL()))
	defer conn.Close(ctx)
	if err := startBilling(ctx, conn); err != nil {
		panic(err)
	}

	publisher := must(conn.Publisher(ctx, messaging.PublisherConfig{}))
	if err := publisher.Publish(ctx, messaging.Message{Queue: "orders"}); err != nil {
		panic(err)
	}
	broker.DuplicateNext()
	if err := publisher.Publish(ctx, messaging.Message{Queue: "orders", Body: []byte("order 1")}); err != nil {
		panic(err)
	}
	if err := broker.Wait(ctx); err != nil {
		panic(err)
	}

	for _, m := range broker.Published() {
		if m.Topic != "" {
			fmt.Printf("%s: %s\n", m.Topic, m.Body)
		}
	}
	fmt.Println("dead letter:", broker.DeadLetters()[0].Reason)
	// Output:
	// invoices/issued: order 1
	// invoices/issued: order 1
	// dead letter: empty order
}

func ExampleBroker_RefuseNext() {
	ctx := context.Background()
	broker := memory.NewBroker()
	defer broker.Close()
	conn := must(transport.Open(ctx, broker.URL()))
	defer conn.Close(ctx)
	publisher := must(conn.Publisher(ctx, messaging.PublisherConfig{}))

	broker.RefuseNext(messaging.ErrUnauthorized)
	for range 2 {
		err := publisher.Publish(ctx, messaging.Message{Topic: "audit"})
		fmt.Println("refused:", errors.Is(err, messaging.ErrUnauthorized), "published:", len(broker.Published()))
	}
	// Output:
	// refused: true published: 0
	// refused: false published: 1
}

func ExampleBroker_Down() {
	ctx := context.Background()
	broker := memory.NewBroker()
	defer broker.Close()
	conn := must(transport.Open(ctx, broker.URL()))
	defer conn.Close(ctx)
	publisher := must(conn.Publisher(ctx, messaging.PublisherConfig{}))

	broker.Down()
	brief, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
	defer cancel()
	fmt.Println("timed out:", errors.Is(publisher.Publish(brief, messaging.Message{Topic: "audit"}), context.DeadlineExceeded))

	broker.Restore()
	fmt.Println("afterwards:", publisher.Publish(ctx, messaging.Message{Topic: "audit"}))
	// Output:
	// timed out: true
	// afterwards: <nil>
}

// The tests below are the ones that docs/testing.md shows.

func TestBillingIssuesAnInvoice(t *testing.T) {
	conn, broker := memory.Open(t)
	ctx := t.Context()
	check(t, startBilling(ctx, conn))

	publisher, err := conn.Publisher(ctx, messaging.PublisherConfig{})
	check(t, err)
	check(t, publisher.Publish(ctx, messaging.Message{Queue: "orders", Body: []byte("order 1")}))
	check(t, broker.Wait(ctx))

	if got := broker.Published(); len(got) != 2 || got[1].Topic != "invoices/issued" {
		t.Errorf("published %+v", got)
	}
}

func TestBillingGivesUpAfterTenMinutes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conn, broker := memory.Open(t)
		ctx, start := t.Context(), time.Now()
		publisher, err := conn.Publisher(ctx, messaging.PublisherConfig{
			Topology: messaging.Topology{Queues: []messaging.Queue{{Name: "orders"}}},
		})
		check(t, err)
		check(t, publisher.Publish(ctx, messaging.Message{Queue: "orders", Body: []byte("order 1")}))
		for range 11 {
			broker.RefuseNext(messaging.ErrUnauthorized) // each attempt's invoice
		}

		check(t, startBilling(ctx, conn))
		check(t, broker.Wait(ctx))

		if len(broker.DeadLetters()) != 1 || time.Since(start) != 10*time.Minute {
			t.Errorf("after %v: %+v", time.Since(start), broker.DeadLetters())
		}
	})
}

// Existing joins a RabbitMQ topology that another team owns: it consumes their
// queue without declaring anything, and publishes to their exchange. It also
// runs in memory, which routes as AMQP does.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	_ "github.com/ferrymq/ferry/transport/amqp"
	_ "github.com/ferrymq/ferry/transport/memory"
)

const (
	exchange = "example.shop"
	queue    = "example.shop.visits"
)

// theirs is what the other team has declared.
var theirs = messaging.Topology{
	Exchanges: []messaging.Exchange{{Name: exchange, Type: "topic"}},
	Queues:    []messaging.Queue{{Name: queue}},
	Bindings:  []messaging.Binding{{Exchange: exchange, Queue: queue, RoutingKey: "users.*"}},
}

func main() {
	if err := run(context.Background(), cmp.Or(os.Getenv("FERRY_URL"), "memory://"), os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, url string, out io.Writer) error {
	conn, err := transport.Open(ctx, url)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	admin := conn.Admin()
	if err := admin.Declare(ctx, theirs); err != nil { // stands in for the other team
		return err
	}
	return errors.Join(join(ctx, conn, out), admin.DeleteQueue(ctx, queue), admin.DeleteExchange(ctx, exchange))
}

// join needs no right to configure.
func join(ctx context.Context, conn messaging.Connection, out io.Writer) error {
	consumer, err := conn.Consumer(ctx, messaging.ConsumerConfig{})
	if err != nil {
		return err
	}
	defer consumer.Close(ctx)
	seen := make(chan string, 1)
	_, err = consumer.Subscribe(ctx, messaging.SubscriptionConfig{Queue: queue, Existing: true},
		func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
			seen <- fmt.Sprintf("%s with key %s: %s", d.Exchange, d.RoutingKey, d.Body)
			return messaging.Ack, nil
		})
	if err != nil {
		return err
	}

	publisher, err := conn.Publisher(ctx, messaging.PublisherConfig{Mandatory: true})
	if err != nil {
		return err
	}
	err = publisher.Publish(ctx, messaging.Message{Exchange: exchange, RoutingKey: "orders.new"})
	if !errors.Is(err, messaging.ErrNoRoute) {
		return errors.Join(errors.New("expected no route for orders.new"), err)
	}
	fmt.Fprintln(out, "nothing is bound to orders.new")

	err = publisher.Publish(ctx, messaging.Message{Exchange: exchange, RoutingKey: "users.visit", Body: []byte("/pricing")})
	if err != nil {
		return err
	}
	select {
	case line := <-seen:
		fmt.Fprintln(out, line)
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

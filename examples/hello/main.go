// Hello sends one message to itself, on the broker that FERRY_URL names.
package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"os"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	_ "github.com/ferrymq/ferry/transport/all"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	conn, err := transport.Open(ctx, cmp.Or(os.Getenv("FERRY_URL"), "memory://"))
	if err != nil {
		return err
	}
	defer conn.Close(ctx) // drains: running handlers finish first

	consumer, err := conn.Consumer(ctx, messaging.ConsumerConfig{})
	if err != nil {
		return err
	}
	got := make(chan string, 1)
	_, err = consumer.Subscribe(ctx, messaging.SubscriptionConfig{Topic: "greetings/+"},
		func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
			got <- d.Topic + ": " + string(d.Body)
			return messaging.Ack, nil // an error would be retried, then dead-lettered
		})
	if err != nil {
		return err
	}

	publisher, err := conn.Publisher(ctx, messaging.PublisherConfig{})
	if err != nil {
		return err
	}
	// Publish returns once the broker has the message.
	err = publisher.Publish(ctx, messaging.Message{Topic: "greetings/en", Body: []byte("hello")})
	if err != nil {
		return err
	}
	fmt.Println(<-got)
	return nil
}

package main

import (
	"context"
	"errors"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

type order struct {
	ID      string `json:"id"`
	Address string `json:"address"`
}

type shipment struct {
	OrderID string `json:"order_id"`
}

// startShipping turns each placed order into a shipment. It knows nothing of
// the transport, so a unit test runs it on memory.
func startShipping(ctx context.Context, conn messaging.Connection) error {
	publisher, err := conn.Publisher(ctx, messaging.PublisherConfig{Name: "shipping"})
	if err != nil {
		return err
	}
	consumer, err := conn.Consumer(ctx, messaging.ConsumerConfig{}) // replicas take no Name
	if err != nil {
		return err
	}
	_, err = consumer.Subscribe(ctx, messaging.SubscriptionConfig{
		Topic: "orders/placed", Group: "shipping", Concurrency: 8, AckTimeout: time.Minute,
	}, messaging.Handle(func(ctx context.Context, o order, _ *messaging.Delivery) error {
		if o.Address == "" {
			return messaging.Permanent(errors.New("the order has no address"))
		}
		// Delivery is at least once, so an ID made from the order's lets readers drop repeats.
		m := messaging.Message{Topic: "shipments/created", ID: "shipment-" + o.ID}
		return messaging.Publish(ctx, publisher, m, shipment{OrderID: o.ID})
	}))
	return err
}

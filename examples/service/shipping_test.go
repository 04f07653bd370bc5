package main

import (
	"errors"
	"testing"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/memory"
)

func TestShipping(t *testing.T) {
	ctx := t.Context()
	conn, broker := memory.Open(t)
	if err := startShipping(ctx, conn); err != nil {
		t.Fatal(err)
	}
	shop, err := conn.Publisher(ctx, messaging.PublisherConfig{})
	if err != nil {
		t.Fatal(err)
	}
	placed := messaging.Message{Topic: "orders/placed"}
	err = errors.Join(
		messaging.Publish(ctx, shop, placed, order{ID: "1"}),
		messaging.Publish(ctx, shop, placed, order{ID: "2", Address: "1 Quay Street"}),
		broker.Wait(ctx), // until every handler is done
	)
	if err != nil {
		t.Fatal(err)
	}

	var shipments []string
	for _, m := range broker.Published() {
		if m.Topic == "shipments/created" {
			shipments = append(shipments, string(m.Body))
		}
	}
	if len(shipments) != 1 || shipments[0] != `{"order_id":"2"}` {
		t.Errorf("shipments: %q", shipments)
	}
	if dead := broker.DeadLetters(); len(dead) != 1 || dead[0].Reason != "the order has no address" {
		t.Errorf("dead letters: %+v", dead)
	}
}

package messaging_test

import (
	"context"
	"errors"
	"fmt"
	"go/build"
	"strings"
	"testing"

	"github.com/ferrymq/ferry/messaging"
)

func TestImportsOnlyTheStandardLibrary(t *testing.T) {
	pkg, err := build.ImportDir(".", 0)
	if err != nil {
		t.Fatal(err)
	}
	for _, path := range pkg.Imports {
		if host, _, _ := strings.Cut(path, "/"); strings.Contains(host, ".") {
			t.Errorf("messaging imports %s", path)
		}
	}
}

func TestHandleSettlesByTheError(t *testing.T) {
	boom := errors.New("boom")
	for _, c := range []struct {
		body    string
		result  error
		status  messaging.ConsumerStatus
		wantErr error
	}{
		{"1", nil, messaging.Ack, nil},
		{"1", messaging.Permanent(nil), messaging.Ack, nil},
		{"1", boom, messaging.Requeue, boom},
		{"1", fmt.Errorf("wrapped: %w", messaging.Permanent(boom)), messaging.Drop, boom},
		{"one", nil, messaging.Drop, messaging.ErrInvalid},
	} {
		h := messaging.Handle(func(context.Context, int, *messaging.Delivery) error { return c.result })
		status, err := h(t.Context(), &messaging.Delivery{Message: messaging.Message{Body: []byte(c.body)}})
		if status != c.status || !errors.Is(err, c.wantErr) {
			t.Errorf("body %s, result %v: got %v, %v; want %v, %v", c.body, c.result, status, err, c.status, c.wantErr)
		}
	}
}

func TestRecorderKeepsTheFirstSettlement(t *testing.T) {
	recorder := new(messaging.Recorder)
	d := &messaging.Delivery{Responder: recorder}
	if status, _ := recorder.Settlement(); status != messaging.Pending {
		t.Errorf("before Settle: %v", status)
	}
	boom := errors.New("boom")
	if err := d.Settle(messaging.Drop, boom); err != nil {
		t.Fatal(err)
	}
	if err := d.Settle(messaging.Ack, nil); !errors.Is(err, messaging.ErrClosed) {
		t.Errorf("second Settle: %v", err)
	}
	if status, cause := recorder.Settlement(); status != messaging.Drop || !errors.Is(cause, boom) {
		t.Errorf("recorded %v, %v", status, cause)
	}
}

func TestDeliveryWithNoResponderSaysWhatToDo(t *testing.T) {
	d := new(messaging.Delivery)
	for _, err := range []error{d.Settle(messaging.Ack, nil), d.Reply(t.Context(), messaging.Message{})} {
		if !errors.Is(err, messaging.ErrInvalid) || !strings.Contains(err.Error(), "Recorder") {
			t.Errorf("got %v", err)
		}
	}
}

func TestBatchErrorShowsEveryFailure(t *testing.T) {
	err := &messaging.BatchError{Errs: []error{nil, messaging.ErrNoRoute, messaging.ErrUnconfirmed}}
	if !errors.Is(err, messaging.ErrNoRoute) || !errors.Is(err, messaging.ErrUnconfirmed) {
		t.Error("errors.Is misses a failure")
	}
	if want := "2 of 3 messages failed; the first is at index 1: no route"; err.Error() != want {
		t.Errorf("got %q, want %q", err, want)
	}
}

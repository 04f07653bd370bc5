package cli

import (
	"cmp"
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/ferrymq/ferry/messaging"
)

func (a *app) callCommand() *cobra.Command {
	var f messageFlags
	cmd := &cobra.Command{
		Use:        "call (--queue NAME | --topic TOPIC | --exchange NAME) [BODY]",
		SuggestFor: []string{"rpc", "request"},
		Short:      "Send a request and print its reply",
		Long: `Send a request and print its reply.

With no BODY or --file, all of standard input is the request. A file or a pipe
gets the reply's body byte for byte.`,
		Example: `  ferry call --queue prices '{"sku": "A-1"}'
  ferry call --queue thumbnails --file cat.png --timeout 2m > small.png`,
		RunE: func(cmd *cobra.Command, args []string) error { return a.call(cmd.Context(), f, args) },
	}
	f.register(cmd)
	return cmd
}

func (a *app) call(ctx context.Context, f messageFlags, args []string) error {
	request, err := f.template()
	if err != nil {
		return err
	}
	if request.Body, err = a.readBody(ctx, args, cmp.Or(f.file, "-")); err != nil {
		return err
	}
	return a.withBroker(ctx, func(s session) error {
		ctx, cancel := a.bounded(ctx)
		defer cancel()
		rpc, err := s.RPC(ctx, messaging.RPCConfig{Name: f.name})
		if err != nil {
			return err
		}
		stop := a.busy("waiting for the reply")
		reply, err := rpc.Call(ctx, request)
		stop()
		switch {
		case errors.Is(err, context.DeadlineExceeded) && exitCode(err) == ExitUnconfirmed:
			return explain(err, "no reply came, but the handler may have run; check that its service is up, or raise --timeout")
		case err != nil:
			return rewordNoRoute(err, request)
		case a.json:
			return a.write(view{Message: reply}.jsonLine())
		case !a.StdoutTerminal:
			return a.write(reply.Body)
		case len(reply.Body) == 0:
			a.notef("the reply is empty")
		}
		return a.write([]byte(escapeLines(string(reply.Body), "")))
	})
}

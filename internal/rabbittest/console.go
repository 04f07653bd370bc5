package rabbittest

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"
)

// consoleProgram runs inside the broker. It evaluates each line of descriptor
// 3, and answers on descriptor 4 with "+" and JSON or "-" and a complaint.
const consoleProgram = `spawn(fun() ->
	Port = open_port({fd, 3, 4}, [{line, 1048576}]),
	Eval = fun(Text) ->
		try
			{ok, Tokens, _} = erl_scan:string(Text ++ "."),
			{ok, Exprs} = erl_parse:parse_exprs(Tokens),
			{value, Value, _} = erl_eval:exprs(Exprs, []),
			["+", rabbit_json:encode(Value)]
		catch Class:Reason -> io_lib:format("-~0p", [{Class, Reason}])
		end
	end,
	Loop = fun Loop() ->
		receive {Port, {data, {eol, Text}}} ->
			{Pid, Ref} = spawn_monitor(fun() -> exit({answer, Eval(Text)}) end),
			receive
				{_, Ref, _, _, {answer, Answer}} -> port_command(Port, [Answer, 10]);
				{_, Ref, _, _, Why} -> port_command(Port, io_lib:format("-~0p~n", [Why]))
			after 60000 ->
				demonitor(Ref, [flush]),
				exit(Pid, kill),
				port_command(Port, ["-timeout", 10])
			end,
			Loop()
		end
	end,
	Loop()
end)`

// console is this process's end of the pipes to consoleProgram.
type console struct {
	requests, replies *os.File
	lines             *bufio.Reader
}

// newConsole also returns the broker's ends.
func newConsole() (*console, []*os.File, error) {
	theirRequests, requests, err := os.Pipe()
	if err != nil {
		return nil, nil, err
	}
	replies, theirReplies, err := os.Pipe()
	if err != nil {
		return nil, nil, errors.Join(err, theirRequests.Close(), requests.Close())
	}
	return &console{requests, replies, bufio.NewReader(replies)}, []*os.File{theirRequests, theirReplies}, nil
}

func (c *console) eval(expr string) ([]byte, error) {
	if err := c.replies.SetReadDeadline(time.Now().Add(patience)); err != nil {
		return nil, err
	}
	if _, err := c.requests.WriteString(strings.ReplaceAll(expr, "\n", " ") + "\n"); err != nil {
		return nil, err
	}
	line, err := c.lines.ReadBytes('\n')
	switch {
	case errors.Is(err, io.EOF):
		return nil, errors.New("the broker exited")
	case err != nil:
		return nil, err
	case line[0] == '-':
		return nil, errors.New(strings.TrimSpace(string(line[1:])))
	}
	return line[1:], nil
}

// awaitEnd returns when the broker has exited.
func (c *console) awaitEnd() error {
	if err := c.replies.SetReadDeadline(time.Now().Add(patience)); err != nil {
		return err
	}
	_, err := io.Copy(io.Discard, c.lines)
	return err
}

func (c *console) close() {
	_ = c.requests.Close()
	_ = c.replies.Close()
}

// Eval evaluates Erlang expressions, with no final full stop, inside the
// broker. Each %s in format takes one of args as a binary. The value must have
// a JSON form, and is decoded into result unless that is nil.
func (n *Node) Eval(result any, format string, args ...string) error {
	binaries := make([]any, len(args))
	for i, arg := range args {
		binaries[i] = erlangBinary(arg)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.console == nil {
		return fmt.Errorf("rabbittest: %s is stopped", n.name)
	}
	value, err := n.console.eval(fmt.Sprintf(format, binaries...))
	if err == nil && result != nil {
		err = json.Unmarshal(value, result)
	}
	if err != nil {
		return fmt.Errorf("rabbittest: on %s, %.60q: %w", n.name, format, err)
	}
	return nil
}

func erlangBinary(s string) string {
	octets := make([]string, len(s))
	for i := range len(s) {
		octets[i] = strconv.Itoa(int(s[i]))
	}
	return "<<" + strings.Join(octets, ",") + ">>"
}

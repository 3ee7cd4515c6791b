import { mount } from "./mount";
import { TraceApp } from "./trace/TraceApp";

export default mount(TraceApp);
